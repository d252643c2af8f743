"""Lists of tasks and nodes, as people, spreadsheets and other schedulers write them."""

import json
from datetime import datetime

import pytest

from stower.common.api.history import FIELDS
from stower.common.config.settings import FrameworkSettings
from stower.common.errors import StowerError
from stower.common.text import margins, numbers
from stower.common.text.units import GIB, MIB
from stower.simulation import table
from stower.simulation.columns import Column
from stower.simulation.trace import Hints, read_trace

NODES = "cpus,memory,gpus\n8,64g,2\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(tasks, nodes=NODES, date_order=None, ignore_times=False, **columns):
        paths = [tmp_path.joinpath(name).relative_to(tmp_path) for name in ("nodes", "tasks")]
        for path, text in zip(paths, (nodes, tasks), strict=True):
            path.write_text(text, "utf-8")
        choices = {Column(*ours.split("__")): theirs for ours, theirs in columns.items()}
        hints = Hints(choices, {}, date_order)
        return read_trace(*paths, FrameworkSettings(), ignore_times, hints)

    return call


def rows(trace):
    """Return each task's CPUs, GiB, GPUs, arrival and duration."""
    return [
        (size.milli_cpus / 1000, size.memory / GIB, size.milli_gpus / 1000, t.submit, t.duration)
        for t in trace.tasks
        for size in [t.spec.resources]
    ]


def gangs(trace):
    members = {}
    for task in trace.tasks:
        if task.spec.gang:
            members.setdefault(task.spec.gang, []).append(task.name)
    assert all(gang.size == len(names) for gang, names in members.items())
    return sorted(map(sorted, members.values()))


HEADER = "name,cpus,memory_gb,submit,duration\n"
BODY = "a,2.5,16,0,1200.5\nb,1,8,60,3600\n"
CLEAN = [(2.5, 16, 0, 0, 1200.5), (1, 8, 0, 60, 3600)]


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (f"Jobs, by user; March\n\n{HEADER}{BODY}", "line 1: left out 'Jobs by user; March' as a"),
        (f"# From: lab\n# By: Ann\n{HEADER}{BODY}", "as a title, and 1 more like it"),
        (f"Task,Size,,Times,\n{HEADER}{BODY}", "as a title"),
        (f"{HEADER}{BODY}Total,3.5,24,,4800.5\n", "line 4: left out 'Total 3.5 24 4800.5' as a"),
        (f"```csv\n{HEADER}{BODY}```\n", "as markup"),
        (HEADER + BODY.replace("\n", f"\n{HEADER}", 1), "as a repeated header"),
        ("cpus,memory,submit,duration\n-,GB,min,s\n2.5,16,0,1200.5\n1,8,1,3600\n", "of units"),
        (
            "| cpus | mem | submit | runtime |\n|---|---|---|---|\n"
            "| 2.5 | 16 GB | 0 | 0:20:00.5 |\n| 1 | 8Gi | 1m | 1h 0m |\n",
            "as markup",
        ),
        (f'{HEADER}a,2.5,16 gb,0,"1,200.5"\nb,\uff11,8,60,"3,600"\n', None),
        ("cpus;Memory, GB;submit;duration\n2,5;16;0;1.200,5\n1;8;60;3.600\n", None),
        (
            "Cores\tRAM [MiB]\tArrival (ms)\tRuntime\n2,5\t16\xa0384\t0\t1200,5\n1\t8192\t6e4\t1h",
            None,
        ),
        ("cpu,mem,submit,start,end\n2500m,16g,10,20,1220.5\n1,8g,70,100,3700\n", None),
    ],
    ids=lambda each: str(each)[:24],
)
def test_a_list_reads_like_a_clean_one(read, text, note):
    trace = read(text)
    assert rows(trace) == CLEAN
    assert [note in each for each in trace.notes] == ([True] if note else [])


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d %H:%M",
        "%Y-%m-%dT%H:%M:%S+08:00",
        "%Y-%m-%d %H.%M",
        "%Y/%m/%d %H:%M",
        "%d/%m/%Y %H:%M",
        "%-m/%-d/%y %I:%M %p",
        "%d.%m.%Y %H:%M",
        "%d-%m-%Y %H:%M",
        "%d %b %Y %H:%M",
        "%d-%b-%y %H:%M",
        "%B %d, %Y %H:%M",
        "%a %b %d %H:%M:%S UTC %Y",
    ],
)
def test_the_whole_column_decides_how_dates_are_read(read, form):
    moments = [datetime(2026, 3, 2, 9), datetime(2026, 4, 1, 15, 30), datetime(2026, 4, 13)]
    text = "cpus,submit\n" + "".join(f'1,"{each:{form}}"\n' for each in moments)
    expected = [(each - moments[0]).total_seconds() for each in moments]
    assert [task.submit for task in read(text).tasks] == expected


@pytest.mark.parametrize(
    ("first", "second", "hints", "hours"),
    [
        ("02/03/2026", "03/03/2026", {"date_order": "dmy"}, 24),
        ("02/03/2026", "03/03/2026", {"date_order": "mdy"}, 28 * 24),
        ("26/03/02", "26/03/03", {"date_order": "ymd"}, 24),
        ("02.03.2026", "03.03.2026", {}, 24),
        ("02/03/2026 9:00", "02/03/2026 11:00", {}, 2),
        ("29 Mar 2026 1:00 GMT+1", "29 Mar 2026 4:00 GMT+2", {}, 2),
        ("46083.375", "46083.4166666667", {"submit__days": "submit"}, 1),
        ("40000", "43600", {"submit__s": "submit"}, 1),
        ("1772442000000", "1772445600000", {"submit__ms": "submit"}, 1),
    ],
)
def test_the_time_between_two_arrivals(read, first, second, hints, hours):
    assert read(f"cpus,submit\n1,{first}\n1,{second}\n", **hints).tasks[1].submit == hours * 3600


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("cpus,submit\n1,02/03/2026\n1,03/03/2026", "line 2, .*'02/03/2026' .* --date-order dmy"),
        (
            "cpus,submit\n1,13/03/2026\n1,03/14/2026",
            "line 3, .* month first, and .* line 2 the day",
        ),
        ("cpus,submit\n1,26/03/02\n1,26/03/03", "may begin with the year"),
        ("cpus,submit\n1,46083.375\n1,46084", "spreadsheet's dates.* --column submit_days=submit"),
        ("cpus,submit\n1,20260302\n1,20260401", "look like dates"),
        ("cpus,submit\n1,1772442000000", "too large for seconds; give --column submit_ms="),
        ("cpus,submit\n1,2026-03-02\n1,60", "line 3, .* is a number, and .* is a date"),
        ("cpus,submit\n1,2026-03-02 09:00Z\n1,2026-03-02 10:00", "no time zone"),
        ("cpus,submit\n1,2026-03-02 09:00 CST", "CST can name several time zones"),
        ("cpus,submit\n1,2 Mar 9:00", "has no year"),
        ("cpus,submit\n1,31/02/2026", "neither seconds nor a date"),
        ("cpus,duration\n1,1:30", "write 1:30:00 or 0:1:30"),
        ("cpus,t,duration\n1,5,60", "columns are cpus, t, duration. Give --column submit=t"),
        ("cpus,start,end\n1,5,60", "Give --column submit=start"),
        ("cpus,end\n1,60", "not when they began"),
        ("cpus,submit,len\n1,5,60", "Give --column duration=len"),
        ("cpus,Asked on\n1,2026-03-02", "Give --column submit='Asked on'"),
        ("cpus,GPUs wanted\n1,2", "Give --column gpus='GPUs wanted'"),
        ("gpus,workers\n1,4", "Give --column count=workers"),
        ("a,b\n1,2", "none of cpus, memory and gpus; its columns are a, b"),
        ("cpus,cores\n1,2", "say the same"),
        ('cpus,note\n1,a\n1,"b\n1,c\n', "line 3: a quote is not closed"),
        ('cpus,gpus,note\n1,0,"a\n1,0,b\n1,0,27"\n', "line 2: a quote is not closed"),
        ("name,cpus,gpus\na,1,1\nb,2,1\nTotal,3,1", "line 4: .* may be a row of totals"),
        ("name,cpus,gpus\na,1,1\nb,2,1\n,3,2", "line 4: .* may be a row of totals"),
        ("name,cpus,gpus\na,1,1\nb,2,1\nTotal,3,2\nMean,1.5,1", "line 4: .* adds up the rows"),
        ("name,cpus\na,1\nExported by Ann", "line 3: it gives no size"),
        ("time,event_type,cpu_request\n0,1,0.0125", "a row for each event"),
        ("JobID|AllocCPUS|Elapsed\n1|2|00:01:00", "lacks Submit or Elapsed.* sacct -a"),
        ("JobID|AllocCPUS|Submit|Elapsed\n1|2|0|00:01:00", "does not say which jobs had GPUs"),
        ("JobID  AllocCPUS\n------ ---------\n1      2", "export with: sacct"),
        ("; Version: 2.2\n1 0 0 9 1" + " -1" * 13 + "\n2 0 0", "line 3: .* not the 18 numbers"),
        ('[{"gpus": 1}]', "it is JSON"),
    ],
    ids=lambda text: text[:24],
)
def test_a_doubtful_list_is_refused_with_its_cause(read, text, cause):
    with pytest.raises(StowerError, match=cause):
        read(text)


def test_columns_can_be_named_and_declined(read):
    text = "Cards,t,Took,model,notes,account\n1,5,2,bert,x,y\n2,65,0.5,vgg,x,y\n"
    trace = read(text, gpus="cards", submit="t", duration__min="Took", model="")
    assert rows(trace) == [(0, 0, 1, 0, 120), (0, 0, 2, 60, 30)]
    assert trace.tasks[0].spec.constraints == ()
    assert trace.notes == ["tasks: ignoring the columns notes, account"]
    assert "all tasks arrive at once" in read("cpus,t,duration\n1,5,9", submit="").notes[-1]
    assert not read("cpus,t,duration\n1,5,9", ignore_times=True).timed
    with pytest.raises(StowerError, match="no column 'When'; its columns are Cards, t"):
        read(text, submit="When")


def test_what_may_be_a_slip_is_noted(read):
    notes = "\n".join(read("user,cpus,gpus,submit,duration\nann,1,0,0,\nAnn,,1,0,5").notes)
    assert "no duration (1)" in notes and "line 3: no cpus" in notes and "two users" in notes


def test_a_task_may_be_named_total(read):
    assert len(read("name,cpus\na,1\nb,1\ntotal,4").tasks) == 3


def test_a_row_of_totals_is_no_node(read):
    trace = read("cpus\n1", "Our machines\nHost,Cores,RAM (GB)\na,8,64\nb,4,32\nTotal,12,96\n")
    assert [(node.name, node.capacity.memory // GIB) for node in trace.nodes] == [
        ("a", 64),
        ("b", 32),
    ]
    with pytest.raises(StowerError, match="nodes, line 3, column cpus: it is empty"):
        read("cpus\n1", "name,cpus\na,8\nSee the wiki\n")


@pytest.mark.parametrize("end", ["", "|"], ids=["--parsable2", "--parsable"])
def test_sacct(read, end):
    lines = [
        "JobID|User|Submit|Start|End|Elapsed|Timelimit|Priority|ReqTRES|AllocTRES|State",
        "7|ann|2026-03-02T09:00:00|2026-03-02T09:01:00|Unknown|1-00:00:10|2-00:00:00|4294901757|"
        "cpu=1,mem=1G,node=1|cpu=2,gres/gpu:a100=2,gres/gpu=2,gres/gpumem=9G,mem=1.50G|RUNNING",
        "7.0||2026-03-02T09:01:00|2026-03-02T09:01:00|Unknown|1-00:00:10||||cpu=2|RUNNING",
        "8_1|bob|2026-03-02T09:30:00|2026-03-02T10:00:00|None|10:20|10:00|1||"
        "cpu=8,gres/gpu:t4=3,mem=8192M,node=2|TIMEOUT",
        "8_[2-9]|bob|2026-03-02T09:30:00|Unknown|Unknown|00:00:00|UNLIMITED|1|cpu=8||PENDING",
        "9|bob|2026-03-02T09:40:00|2026-03-02T09:41:00|None|00:00:00|10:00|1|cpu=8||CANCELLED by 5",
        "10|bob|2026-03-02T10:00:00|2026-03-02T10:00:00|None|00:00:00|Partition_Limit|1||cpu=1|FAILED",
    ]
    trace = read("".join(f"{line}{end}\n" for line in (*lines, lines[0], lines[-1])))
    assert rows(trace) == [
        (2, 1.5, 2, 0, 86410),
        (4, 4, 2, 1800, 620),
        (4, 4, 1, 1800, 620),
        (1, 0, 0, 3600, 0),
    ]
    assert [task.spec.time_limit for task in trace.tasks] == [172800, 620, 620, None]
    assert gangs(trace) == [["8_1-0", "8_1-1"]]
    notes = "\n".join(trace.notes)
    for words in ("1 row for steps", "2 rows for jobs that never ran", "twice", "running (1)"):
        assert words in notes


@pytest.mark.parametrize(("memory", "gib"), [("2Gc", 4), ("3072Mn", 3), ("10G", 5), ("0n", 0)])
def test_sacct_of_an_older_slurm(read, memory, gib):
    header = "JobIDRaw|Submit|ElapsedRaw|TimelimitRaw|NCPUS|NNodes|ReqMem|ReqGRES"
    trace = read(f"{header}\n5|1772442000|90|30|4|2|{memory}|gpu:v100:1\n")
    assert rows(trace) == [(2, gib, 1, 0, 90)] * 2
    assert trace.tasks[0].spec.time_limit == 1800


def test_the_standard_workload_format(read):
    trace = read(
        "; Computer: ours, all of it\n;\n"
        "1  40000  5 100  4 -1 -1  4 200 524288 1 3 1 -1 1 -1 -1 -1\n"
        "2  40010 -1  50 -1 -1 -1 12  -1     -1 0 4 1 -1 1 -1 -1 -1\n"
        "3  40020  9  -1 -1 -1 -1  2 200     -1 5 4 1 -1 1 -1 -1 -1\n"
        "1  40000  5  60  4 -1 -1  4 200     -1 2 3 1 -1 1 -1 -1 -1\n"
    )
    assert rows(trace) == [(4, 2, 0, 0, 100), (6, 0, 0, 10, 50), (6, 0, 0, 10, 50)]
    assert [(t.spec.user, t.spec.time_limit) for t in trace.tasks[:2]] == [("3", 200), ("4", None)]
    assert gangs(trace) == [["2-0", "2-1"]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        pytest.param(
            "job_id,num_gpu,submit_time,iterations,model_name,duration\n0,1,7,9,vgg,30\n1,2,9,9,x,5",
            [(0, 0, 1, 0, 30), (0, 0, 2, 2, 5)],
            id="submit_time",
        ),
        pytest.param(
            "job_name,task_name,inst_num,status,start_time,end_time,plan_cpu,plan_mem,plan_gpu,"
            "gpu_type\nj,worker,2.0,Terminated,40000.0,40038.0,600.0,1.5,50.0,MISC\n"
            "k,ps,1.0,Running,40001.0,,400.0,2.0,,\nl,ps,1.0,Failed,40002.0,40003.0,50.0,2.0,,",
            [(6, 1.5, 0.5, 0, 38), (6, 1.5, 0.5, 0, 38), (0.5, 2, 0, 2, 1)],
            id="Alibaba 2020",
        ),
        pytest.param(
            "job_id,user,node_num,gpu_num,cpu_num,mem_per_pod_GB,state,submit_time,start_time,"
            "end_time,duration,queue\nj,u,2,4,8,10,FAILED,2023-05-01 11:00:00+00:00,"
            "2023-05-01 11:00:10+00:00,2023-05-01 11:00:18+00:00,18,10.0\n"
            "k,u,1,1,1,10,CANCELLED,2023-05-01 11:00:00+00:00,,2023-05-01 11:00:18+00:00,18,",
            [(4, 10, 2, 0, 8)] * 2,
            id="Helios and Acme",
        ),
    ],
)
def test_research_traces(read, text, expected):
    assert rows(read(text)) == expected


def test_phillys_trace(read):
    def attempt(start, end, servers):
        times = {"start_time": f"2017-10-01 {start}", "end_time": end and f"2017-10-01 {end}"}
        return times | {"detail": [{"ip": "m", "gpus": ["gpu0", "gpu1"]}] * servers}

    job = {"status": "Pass", "jobid": "j", "user": "u", "submitted_time": "2017-10-01 00:00:00"}
    ran = [attempt("01:00:00", "01:01:00", 1), attempt("02:00:00", "02:00:30", 2)]
    jobs = [job | {"attempts": each} for each in (ran, [], [attempt("01:00:00", None, 1)])]
    assert rows(read(json.dumps(jobs, indent=4))) == [(0, 0, 2, 0, 90)] * 2


def history(*runs):
    def line(name, start, **cells):
        run = dict.fromkeys(FIELDS, "") | {"name": name, "user": "ann", "job": name, "cpus": 1.0}
        run |= {"memory": 8 * MIB, "gpus": 0.0, "seconds": 10.0, "suspended_seconds": 0.0}
        run["queued_at"] = "2026-03-02T09:00:00.000000000Z"
        run["started_at"] = start and f"2026-03-02T09:00:{start}000000Z"
        return ",".join(map(str, (run | cells).values()))

    lines = [line(name, start, **cells) for name, start, cells in reversed(runs)]
    return "\n".join([",".join(dict.fromkeys([*FIELDS, *runs[0][2]])), *lines])


def test_our_own_history(read):
    trace = read(history(("a", "00.000", {"suspended_seconds": 4}), ("skipped", "", {})))
    assert rows(trace) == [(1, 8 / 1024, 0, 0, 6)]
    assert trace.notes == ["tasks: left out 1 row for jobs that never ran (line 2)"]


def test_runs_that_started_together_are_a_gang_again(read):
    starts = {"a": "00.000", "b": "00.020", "c": "10.100", "d": "10.110"}
    trace = read(history(*((name, start, {"gang": "g"}) for name, start in starts.items())))
    assert [task.name for task in trace.tasks] == list(starts)
    assert gangs(trace) == [["a", "b"], ["c", "d"]]


def test_a_gangs_size_tells_the_gangs_of_one_array_apart(read):
    cells = {"gang": "g", "job": "one", "gang_size": 2}
    trace = read(history(*((f"g{n}", "00.000", cells | {"index": n}) for n in range(4))))
    assert gangs(trace) == [["g0", "g1"], ["g2", "g3"]]


def test_the_work_of_reading_grows_with_the_rows(read, monkeypatch):
    calls = []

    def counted(text):
        calls.append(text)
        return numbers.readings(text)

    monkeypatch.setattr(table, "readings", counted)
    monkeypatch.setattr(margins, "readings", counted)

    def work(count):
        calls.clear()
        body = "".join(f"t;1,5;1.{n + 100}\n" for n in range(count))
        trace = read(f"name;cpus;duration\n{body}Total;{count * 3 // 2};\n")
        assert len(trace.tasks) == count
        return len(calls)

    assert work(400) < 4.2 * work(100)
