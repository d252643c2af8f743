"""`stower simulate`, as a command."""

import json

import pytest

from tests.support.tools import one_line, run

NODES = "name,cpus,memory,gpus\na,8,16g,2\nb,4,8g,0\n"
TASKS = (
    "name,cpus,memory,gpus\nhalf,1.5,1g,0.5\ntwo,1,1g,2\none,1,512m,1\nplain,4,1g,0\nhuge,99,1g,0\n"
)
PLACED = "name,node,gpus\nhalf,a,0\none,a,1\nplain,b,\n"


@pytest.fixture
def simulate(tmp_path):
    def call(nodes, tasks, *options, status=0):
        for name, text in (("nodes.csv", nodes), ("tasks.csv", tasks)):
            (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        command = ("simulate", "--nodes=nodes.csv", "--tasks=tasks.csv", "--placements=out.csv")
        result = run("stower", *command, *options, cwd=tmp_path, status=status)
        result.placements = (tmp_path / "out.csv").read_text() if not status else None
        return result

    return call


@pytest.mark.parametrize(
    "save",
    [
        pytest.param(lambda text: text, id="clean"),
        pytest.param(
            lambda text: "\ufeff" + text.replace("\n", "\r\n") + ",,,\r\n\r\n",
            id="BOM, CRLF, empty rows",
        ),
        pytest.param(
            lambda text: text.replace(",", ";").replace(".", ","),
            id="semicolons and decimal commas",
        ),
        pytest.param(lambda text: text.replace(",", "\t").encode("utf-16"), id="Unicode text"),
        pytest.param(
            lambda text: (
                "sep=,\n"
                + text.replace("name,cpus", '"Name", CPUs ')
                .replace("g,", " GB,")
                .replace(",1,", ",1.0,")
            ),
            id="by hand",
        ),
    ],
)
def test_without_times_what_does_not_fit_is_passed_over(simulate, save):
    result = simulate(save(NODES), save(TASKS))
    assert result.placements == PLACED
    assert result.stdout.startswith("5 tasks on 2 nodes: 3 placed, 1 passed over, 1 refused.")
    assert result.stderr == ""


def test_the_columns_of_alibabas_trace(simulate):
    nodes = "sn,cpu_milli,memory_mib,gpu,model\nt,8000,8192,2,T4\nv,8000,8192,2,V100\n"
    tasks = (
        "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,qos,creation_time,deletion_time,scheduled_time\n"
        "first,1000,1024,2,1000,V100|A10,LS,100,200,100\n"
        "second,1000,0,1,460,V100,BE,110,160,\n"
    )
    result = simulate(nodes, tasks, "--format=json")
    summary = json.loads(result.stdout)
    assert result.placements == "name,node,gpus\nfirst,v,0|1\nsecond,v,0\n"
    assert (summary["seconds"], summary["all"]["waits"]["longest"]) == (150, 90)
    assert simulate(nodes, tasks, "--ignore-times").placements == "name,node,gpus\nfirst,v,0|1\n"


def test_without_times_a_victim_is_passed_over(simulate):
    result = simulate("cpus\n4\n", "name,cpus,priority,preemptible\nx,4,0,true\ny,4,1,\n")
    assert result.placements == "name,node,gpus\ny,node-1,\n"
    assert "1 placed, 1 passed over, 1 preemptions" in result.stdout


def test_waits_fairness_and_a_plot(simulate, tmp_path):
    tasks = "user,cpus,submit,duration\n" + "ann,1,0,1m\n" * 8 + "bob,1,0,00:01:00\n" * 8
    summary = json.loads(simulate("cpus\n4\n", tasks, "--format=json", "--plot=p.png").stdout)
    assert [each["waits"]["mean"] for each in summary["by_user"]] == [90, 90]
    assert (summary["fairness"], summary["use"]) == (1, {"cpus": {"mean": 1, "peak": 1}})
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    weighted = simulate("cpus\n4\n", tasks, "--user-weight=ann=3").stdout
    assert ["ann", "8", "8", "52.5s"] in [line.split()[:4] for line in weighted.splitlines()]


@pytest.mark.parametrize(
    ("tasks", "complaint"),
    [
        ("", "tasks.csv is empty"),
        ("name,cpus\n", "tasks.csv has no rows"),
        ("name\nx\n", "none of cpus, memory and gpus"),
        ("cpuss\n1\n", "unknown column 'cpuss'; did you mean 'cpus'?"),
        ("CPUs\n1\n\ntwo\n", "tasks.csv, line 4, column CPUs: 'two' is not a number"),
        ("cpus,memory\n1,-5\n", "line 2, column memory: '-5' is not a size such as 512m"),
        (
            "cpus,gpus\n1,1.75\n",
            "column gpus: it takes whole GPUs or a part of one; did you mean 2?",
        ),
        ("cpus,duration\n1,soon\n", "column duration: 'soon' is not a duration such as 30s"),
        ("cpus,constraint\n1,a=b\n", "line 2, column constraint: 'a=b' has no == or !="),
        ("cpus;memory\n1;16,384\n", "'16,384' may have a separator of thousands"),
        ("cpus,submit\n1,2024-01-01\n1,\n", "line 3, column submit: it is empty"),
        ("cpus,labels\n1,stower.bogus=1\n", "column labels: unknown label 'stower.bogus'"),
        ("cpus\n1,5\n", "line 2: it has 2 cells and the header 1"),
        ("cpus\n" + "1" * 99_999, "line 2: the limit is 65536 characters"),
        (b"cpus\n\xff\x00\xfe", "it is not UTF-8 text"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_a_bad_table_is_refused_with_its_place(simulate, tasks, complaint):
    assert complaint in one_line(simulate(NODES, tasks, status=1))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--column=size=cpus"], "OURS is one of name, cpus"),
        (["--column=cpus=a", "--column=cpu_milli=b"], "the column cpus is given twice"),
    ],
)
def test_a_bad_choice_of_column_is_refused(simulate, options, complaint):
    assert complaint in simulate(NODES, TASKS, *options, status=2).stderr


def test_the_columns_of_nodes_can_be_named(simulate):
    nodes = "name,Slots,Size,gpus\na,8,16,2\nb,4,8,0\n"
    options = ("--node-column=cpus=Slots", "--node-column=memory_gb=Size")
    assert simulate(nodes, TASKS, *options).placements == PLACED
