"""What a function gives, however it ends."""

import pytest

import dsec
from dsec.calls import MAX_JSON, Call
from dsec_vmm.fncall import Limits, open_pool
from tests.dsec_vmm.fncall.calling import attempt, value


async def test_json_goes_in_and_comes_out_unchanged(pool):
    for data in (None, [1.5, -0.0, True, 10**400], {"é😀": "\udcff\0\n"}, "x" * (MAX_JSON - 200)):
        assert await value(pool, "return args[0]", data) == data
    call = Call("\ufeffdef f(a, *, b):\r\n    return a, b\r\n", "f", [1], {"b": 2})
    assert (await pool.call(call)).value == [1, 2]


async def test_an_async_function_is_awaited(pool):
    source = "import asyncio\nasync def f():\n    await asyncio.sleep(0)\n    return 7"
    assert (await pool.call(Call(source, "f"))).value == 7


async def test_an_exception_comes_with_its_source_lines(pool):
    source = "def inner():\n    raise ValueError('one\\ntwo')\ndef f():\n    print('before')\n    inner()\n"
    outcome = await pool.call(Call(source, "f"))
    assert (outcome.failure.reason, outcome.failure.message) == ("exception", "ValueError: one")
    assert outcome.failure.traceback == (
        'Traceback (most recent call last):\n  File "<call>", line 5, in f\n    inner()\n'
        "  File \"<call>\", line 2, in inner\n    raise ValueError('one\\ntwo')\nValueError: one\ntwo\n"
    )
    assert outcome.output == "before\n"
    assert "def f(:" in (await pool.call(Call("def f(:", "f"))).failure.traceback
    assert "no function named 'g'" in (await pool.call(Call("", "g"))).failure.message


async def test_prints_of_every_kind_are_output_and_never_the_result(pool):
    outcome = await attempt(
        pool,
        r"""
        print("é", end="")
        os.write(2, b"\xff")
        os.system("echo child >> /dev/stdout")
        ctypes.CDLL(None).printf(b"from C")
        return sys.stdin.read()
        """,
    )
    assert (outcome.value, outcome.output) == ("", "é\ufffdchild\nfrom C")


async def test_every_bad_end_is_a_failure_and_the_next_call_works(pool):
    for body, reason, words in [
        ("os._exit(0)", "exit", "status 0"),
        ("sys.exit(3)", "exit", "status 3"),
        ("sys.exit('why')", "exit", "status 1"),
        ("ctypes.string_at(0)", "exit", "SIGSEGV"),
        ("os.kill(0, 9)", "exit", "SIGKILL"),
        ("os.closerange(0, 100)", "exit", "status 1"),
        ("os.execvp('true', ['true'])", "exit", "status 0"),
        ("raise KeyboardInterrupt", "exception", "KeyboardInterrupt"),
        ("f()", "exception", "RecursionError"),
        ("raise ValueError('x' * 20_000_000)", "exception", "ValueError: xxx"),
        ("return {1}", "exception", "set is not JSON"),
        ("return float('nan')", "exception", "not JSON compliant"),
        ("return 10 ** 5000", "exception", "4300"),
        ("sys.set_int_max_str_digits(0); return 10 ** 5000", "exception", "4300"),
        ("return eval('[' * 101 + ']' * 101)", "exception", "deeper than the limit of 100"),
        (f"return 'x' * {MAX_JSON}", "exception", "larger than the limit of 16 MiB"),
        ("bytearray(1 << 60)", "memory", "MemoryError"),
    ]:
        failure = (await attempt(pool, body)).failure
        assert (failure.reason, words in failure.message) == (reason, True), (body, failure)
        assert await value(pool, "return 1") == 1


async def test_a_call_that_never_ends_is_stopped_with_the_end_of_its_output(pool):
    for body in (
        "signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(600)",
        "os.kill(os.getpid(), signal.SIGSTOP)",
        "os.closerange(0, 100); time.sleep(600)",
    ):
        assert (await attempt(pool, body, timeout=0.2)).failure.reason == "timeout"
    outcome = await attempt(pool, "while True: print('y' * 9999)", timeout=1)
    assert (outcome.failure.reason, len(outcome.output)) == ("timeout", 64 << 10)


async def test_a_fork_bomb_is_bounded_and_cleared(pool):
    bomb = """
        while True:
            try:
                os.fork()
            except OSError:
                time.sleep(0.05)
    """
    assert (await attempt(pool, bomb, timeout=1, memory=2 << 30)).failure.reason == "timeout"
    count = "return sum(name.isdigit() for name in os.listdir('/proc'))"
    assert await value(pool, count, memory=2 << 30) < 10


async def test_memory_is_bounded_for_all_that_a_call_holds(pool):
    limit = {"memory": 64 << 20}
    assert await value(pool, "return len(b'x' * (56 << 20))", **limit) == 56 << 20
    for body in (
        "b'x' * (128 << 20)",
        "fd = os.memfd_create('m')\nwhile True: os.write(fd, bytes(1 << 20))",
    ):
        failure = (await attempt(pool, body, **limit)).failure
        assert (failure.reason, "64 MiB" in failure.message) == ("memory", True)
    assert (await attempt(pool, "os.kill(0, 9)", **limit)).failure.reason == "exit"


async def test_preloaded_modules_do_not_count_against_the_memory_limit(pool):
    fields = {"image": "custom", "preload": ("heavy", "chatty"), "memory": 64 << 20}
    outcome = await attempt(pool, "return 'heavy' in sys.modules, len(b'x' * (56 << 20))", **fields)
    assert (outcome.value, outcome.output) == ([True, 56 << 20], "")
    assert (await attempt(pool, "b'x' * (128 << 20)", **fields)).failure.reason == "memory"


async def test_subprocesses_and_threads_work(pool):
    body = """
        import getpass, multiprocessing, subprocess, threading
        with open("a.c", "w") as file:
            file.write("#include <stdio.h>\\nint main() { return putchar(getchar() + 1) < 0; }")
        said = subprocess.check_output("gcc a.c && ./a.out && whoami", shell=True, input="a", text=True)
        with multiprocessing.Pool(2) as workers:
            sizes = workers.map(abs, [-1, -2])
        threading.Thread(target=time.sleep, args=[600]).start()
        if os.fork() == 0:
            return "the copy"
        os.wait()
        return said, sizes, os.getcwd() == os.path.expanduser("~")
    """
    assert await value(pool, body) == ["bfncall\n", [1, 2], True]


@pytest.mark.parametrize(
    ("module", "words"),
    [
        ("absent", "cannot import absent: ModuleNotFoundError"),
        ("broken", "cannot import broken: RuntimeError: no licence"),
        ("crashing", "crashed .* importing crashing"),
        ("forking", "forking leaves a process running"),
    ],
)
async def test_a_preload_that_fails_is_named(pool, module, words):
    with pytest.raises(dsec.InvalidSpec, match=words):
        await attempt(pool, "pass", image="custom", preload=(module,))


async def test_an_image_that_cannot_run_a_call_is_named(pool):
    with pytest.raises(dsec.InvalidSpec, match="needs python3, and layer has none"):
        await attempt(pool, "pass", image="layer")
    with pytest.raises(dsec.ImageNotFound, match="absent"):
        await attempt(pool, "pass", image="absent")


async def test_an_earlier_oom_kill_is_not_held_against_a_later_call(host):
    hog = """return os.system("exec python3 -c 'bytes(1) * (1 << 30)'")"""
    async with open_pool(host, Limits(containers=1)) as pool:
        assert await value(pool, hog, memory=64 << 20) == 9
        assert (await attempt(pool, "os.kill(0, 9)", memory=64 << 20)).failure.reason == "exit"
