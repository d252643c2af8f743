# The functions that the cases share.
up() { name=$1; shift; docker run -d --name "$name" "$@" busybox sleep 99 >/dev/null; }
three() { n=0; for name in ax bx cx; do n=$((n + 1)); docker create --name $name -l n=$n busybox true >/dev/null; done; }
image() { printf 'FROM busybox\nRUN echo %s > /f\nCMD cat /f\n' "$2" | docker build -q -t "$1" - >/dev/null 2>&1; }
names() { docker ps -a --format '{{.Names}}' "$@" | xargs; }
networks() { docker inspect -f '{{range $name, $_ := .NetworkSettings.Networks}}{{$name}} {{end}}' "$1"; }
now() { date +%s.%N; }
events() { docker events --since "$since" --until "$(now)" "$@"; }
is() { test "$(docker inspect -f "$2" "$1")" = "$3"; }
logged() { docker logs "$1" | grep -q "$2"; }
happened() { events -f "container=$1" -f "event=$2" | grep -q .; }
# An engine may learn of an exit before the OOM kill that caused it, so the container outlives this.
# It asks for a fixed amount: a limit that is not applied must fail the case, not fill the machine.
starve() { docker exec "$1" dd if=/dev/zero of=/dev/null bs=128M count=1; echo $?; eventually happened "$1" oom; }
# A CLI sizes the terminal after the start, and complains if the container has ended by then.
export SIZED='until stty size 2>&1 | grep -q "^31 "; do sleep 0.05; done'
terminal() { python "$TERMINAL" "$@"; }
eventually() {
    for _ in $(seq 600); do "$@" 2>/dev/null && return; sleep 0.05; done
    echo "never: $*"; exit 99
}
