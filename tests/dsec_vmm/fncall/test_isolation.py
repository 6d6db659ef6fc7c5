"""A call sees nothing of the one before."""

import pytest

from dsec_vmm.fncall import Limits, open_pool
from tests.dsec_vmm.fncall.calling import attempt, value

HOSTNAME = "return socket.gethostname()"


@pytest.fixture
async def pool(host):
    async with open_pool(host, Limits(containers=1)) as pool:
        yield pool


async def test_files_are_removed_and_the_container_is_kept(pool):
    folders = [".", "/tmp", "/var/tmp", "/dev/shm"]
    look = """
        home = os.stat(".")
        listing = [os.listdir(folder) for folder in (*args, "/dev/mqueue")]
        return socket.gethostname(), listing, home.st_mode, home.st_mtime, os.listxattr(".")
    """
    litter = """
        for folder in args:
            os.makedirs(f"{folder}/a/b")
            os.symlink("/usr", f"{folder}/link")
            os.mkfifo(f"{folder}/a/fifo")
            open(os.fsencode(folder) + b"/\\xff", "w").close()
            os.chmod(f"{folder}/a", 0)
        assert ctypes.CDLL(None).mq_open(b"/queue", os.O_CREAT, 0o600, None) >= 0
    """
    before = await value(pool, look, *folders)
    assert before[1] == [[]] * 5
    for body in (litter, "os.chmod('.', 0)", "os.setxattr('.', 'user.note', b'x')", "os.utime('.', (5, 5))"):
        await value(pool, body, *folders)
        assert await value(pool, look, *folders) == before


async def test_no_process_outlives_its_call(pool):
    look = "return socket.gethostname(), sum(name.isdigit() for name in os.listdir('/proc'))"
    before = await value(pool, look)
    for body in (
        "os.system('setsid sleep 600 &')",
        "if os.fork() == 0:\n    while os.fork() == 0: os.setsid()\n    os._exit(0)",
        "os.system('setsid sleep 600 &'); os._exit(0)",
        "os.system('setsid sleep 600 &'); time.sleep(600)",
    ):
        await attempt(pool, body, timeout=0.5)
        assert await value(pool, look) == before


async def test_what_cannot_be_cleaned_costs_the_container(pool):
    look = """
        socket.socket().bind(("127.0.0.1", 8000))
        ipc = [len(open(f"/proc/sysvipc/{kind}").readlines()) for kind in ("shm", "msg", "sem")]
        return os.listdir("/open"), open("/open/file").read(), os.listdir("/tmp"), ipc
    """
    for body in (
        "open('/open/new', 'w')",
        "open('/open/file', 'w')",
        "os.unlink('/open/file')",
        "assert ctypes.CDLL(None).shmget(1, 4096, 0o1600) >= 0",
        "assert ctypes.CDLL(None).msgget(1, 0o1600) >= 0",
        "assert ctypes.CDLL(None).semget(1, 1, 0o1600) >= 0",
        "os.chdir('/tmp')\nfor _ in range(1500): os.mkdir('d'); os.chdir('d')",
        """
        server = socket.create_server(("127.0.0.1", 8000))
        client = socket.create_connection(("127.0.0.1", 8000))
        server.accept()[0].close()
        """,
    ):
        await value(pool, body, image="custom")
        assert await value(pool, look, image="custom") == [["file"], "as built", [], [1, 1, 1]], body


async def test_modules_are_as_they_were_loaded_but_for_their_random_state(pool):
    body = """
        import random, stateful
        stateful.seen.append(os.environ.get("NOTE"))
        os.environ["NOTE"] = "set"
        return socket.gethostname(), stateful.seen, random.random(), stateful.dice.random()
    """
    first, second = [await value(pool, body, image="custom", preload=("stateful",)) for _ in range(2)]
    assert first[:2] == second[:2] == [first[0], [None]]
    assert len({*first[2:], *second[2:]}) == 4


async def test_a_call_inherits_no_bytes_of_the_one_before(pool):
    search = """
        import re
        pattern, found = re.compile(rb"marker-(\\d)-end"), set()
        with open("/proc/self/maps") as maps, open("/proc/self/mem", "rb", 0) as memory:
            for line in maps.readlines():
                if line.split()[1].startswith("rw"):
                    start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
                    memory.seek(start)
                    found.update(pattern.findall(memory.read(end - start)))
        return socket.gethostname(), sorted(map(int, found))
    """
    name = await value(pool, HOSTNAME)
    await value(pool, "print('marker-1-end' * 999); return 'marker-2-end' * 999", "marker-3-end" * 999)
    assert await value(pool, search, "marker-4-end") == [name, [4]]


async def test_a_call_has_no_power_over_the_server(pool):
    body = """
        me = os.getpid()
        others = [pid for pid in map(int, filter(str.isdigit, os.listdir("/proc"))) if pid != me]
        steps = [lambda: os.setuid(0), lambda: open("/etc/passwd", "a"), lambda: open("/dev/.dsec-fncall/x", "w")]
        for pid in others:
            steps += [
                lambda pid=pid: os.kill(pid, 0),
                lambda pid=pid: open(f"/proc/{pid}/mem", "rb"),
                lambda pid=pid: os.listdir(f"/proc/{pid}/fd"),
                lambda pid=pid: os.setpriority(os.PRIO_PROCESS, pid, 5),
            ]
        refused = 0
        for step in steps:
            try:
                step()
            except PermissionError:
                refused += 1
        status = dict(line.split(":") for line in open("/proc/self/status"))
        powers = [int(status[field], 16) for field in ("CapPrm", "CapEff", "NoNewPrivs")]
        return len(others) >= 3, len(steps) - refused, powers, os.getgroups(), len(os.listdir("/proc/self/fd"))
    """
    # The descriptors are its three streams, its answer, and the listing itself.
    assert await value(pool, body) == [True, 0, [0, 0, 1], [], 5]
