"""What each command's --help ends with. A test parses every line."""

_TEXT = """
stower up -- stower run host echo hello
stower up -d --node count=4,cpus=2,memory=4g
stower up --dir /var/lib/stower --config stower.toml
stower down
stower down --dir /var/lib/stower
stower run --rm --cpus 2 -m 4g python:3 python -c 'print(1)'
stower run --rm --gpus 1 --upload . --download results trainer python train.py
stower run -d --name sweep --count 500 --gpus 1 trainer
stower run -d --name sweep --each runs.csv --max-parallel 8 trainer
stower run --count 2 --gang g --gpus 8 trainer torchrun train.py
stower run --rm --gpus all --shm-size 8g --env-file .env trainer
stower run -d --name eval --each configs.csv --after train:each --retries 2 trainer
stower run --rm --gpus 1 --forward 8888 jupyter
stower run --dry-run --gpus 8 --constraint disk==ssd trainer
stower create --name web -p 80:80 nginx
stower exec -it web sh
stower cp train:results .
stower cp sweep:/code/metrics.json metrics
stower cp notes.txt train:/tmp
stower forward lab 8888
stower forward train-0 16006:6006 0:8080
stower ps -a
stower ps --user ann --unfold
stower ps -q -f status=queued
stower arrays
stower arrays sweep
stower history
stower history sweep --outcome failed,timed-out
stower history --user ann --since 30d --format csv > runs.csv
stower logs -f --tail 20 web
stower logs -f sweep
stower wait sweep
stower wait --check sweep
stower retry sweep
stower start web
stower stop -t 30 web
stower kill -s HUP web
stower update train --time-limit 12h
stower update sweep --max-parallel 4 --constraint gpu.model==H100
stower suspend train sweep
stower resume train
stower top
stower top --format json
stower gpus
stower gpus --clear gpu1:3
stower rm -f web sweep
stower inspect web
stower events --since 10m -f event=die
stower info
stower version
stower dashboard
stower dashboard --no-open --port 8080
stower nodes
stower nodes --format json
stower sites
stower volumes
stower volumes create data --size 100g --constraint disk==ssd
stower images
stower images share trainer --with bob
stower pool
stower pool --hold small-1a2b3c
stower queue
stower queue --all --unfold
stower why sweep-17
stower shares
stower usage --since 7d --by project
stower usage --since 2026-03-01 --until 2026-04-01 --by user,day --format csv
stower offers
stower reserve deadline --user ann,bob --gpus 16 --start 2030-01-28 --duration 3d
stower reserve kernel --maintenance --all --start 2030-02-04T08:00 --duration 4h
stower reserve deadline --cancel
stower reservations
stower drain node-3
stower drain --undo node-3
stower forget node-3
stower reload
stower backup /backups/monday
stower restore /backups/monday --dir /var/lib/stower
stower simulate --nodes nodes.csv --tasks tasks.csv --plot packing.png
stower replay examples/offers.jsonl
stower init --dir /var/lib/stower --address head.example.org
stower token --dir /var/lib/stower --expires 10m
stower user add ann --dir /var/lib/stower --out ann
stower user list
stower login ann
stower login ann --name lab -H tcp://head.example.org
stower whoami
stower rotate --dir /var/lib/stower --overlap 14d
stower rotate --dir /var/lib/stower --finish
stower rotate --dir /var/lib/stower --stolen
stower revoke user ann
stower revoke token
stower migrate --dir /var/lib/stower --to postgresql://stower@db/stower
stower doctor
stower doctor --dir /var/lib/stower
stower completion bash > ~/.local/share/bash-completion/completions/stower
stower completion fish > ~/.config/fish/completions/stower.fish
stower units /etc/systemd/system
stower master --dir /var/lib/stower --monitor 9464
stower framework --dir /var/lib/stower --log-format json
stower framework --driver kubernetes --kubeconfig ~/.kube/config --dir state
stower framework --driver mesos --master http://mesos:5050 --role batch --dir state
stower executor --dir /var/lib/stower --join head.example.org --token TOKEN
"""

EXAMPLES: dict[str, list[str]] = {}
for _line in _TEXT.strip().splitlines():
    EXAMPLES.setdefault(_line.split()[1], []).append(_line)
