"""The same client under asyncio and trio."""

import asyncio
import subprocess
import sys

import anyio
import pytest

import dsec
from tests.dsec.nodes import BASE, eventually, runs

loops = pytest.mark.parametrize("loop", ["asyncio", "trio"])


@loops
def test_each_kind_of_handle_works(node, loop, tmp_path):
    async def main():
        async with dsec.AsyncClient() as client, client.create(BASE) as box:
            assert (await box.exec("echo hi")).text == "hi\n"
            async with box.spawn("python3 -u -m http.server -d /etc 8000") as server:
                assert "Serving" in (await anext(aiter(server))).text
                async with await box.connect(8000) as port:
                    await port.write("GET /hostname HTTP/1.0\r\n\r\n")
                    assert (await port.read()).startswith(b"HTTP/1.0 200")
            assert (await server.wait()).exit_code == 137
            async with box.shell() as shell:
                assert (await shell.run("exit 3")).exit_code == 3
            await box.download("/etc/apt", tmp_path)
            await box.upload(tmp_path, "/copy")
            assert (await box.exec("diff -r /etc/apt /copy")).exit_code == 0

    anyio.run(main, backend=loop)


@loops
def test_cancelling_kills_the_command_and_closes_the_sandbox(client, box, loop):
    async def main():
        async with dsec.AsyncClient() as client:
            same = await client.get(box.id)
            async with anyio.create_task_group() as tasks, client.create(BASE):
                tasks.start_soon(same.exec, "sleep 986")
                await anyio.to_thread.run_sync(eventually, lambda: runs(box, "sleep 986"))
                tasks.cancel_scope.cancel()

    anyio.run(main, backend=loop)
    eventually(lambda: not runs(box, "sleep 986"))
    assert [each.id for each in client.list()] == [box.id]


def test_a_create_that_asyncio_cancels_at_any_moment_leaves_nothing(client):
    async def main():
        async with dsec.AsyncClient() as client:
            for delay in range(0, 100, 10):
                task = asyncio.create_task(client.create(BASE))
                await asyncio.sleep(delay / 1000)
                if not task.cancel():
                    await task.result().close()
                await asyncio.wait([task])

    asyncio.run(main())
    assert client.list(all=True) == []


def test_one_client_holds_2000_requests_at_once_under_the_usual_limit_on_files(box):
    # None of the waits can end until all have their connection.
    script = """if True:
        import asyncio, dsec, os, resource, sys
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        async def main():
            box = await dsec.AsyncClient().get(sys.argv[1])
            process = await box.spawn("cat")
            waits = asyncio.gather(*(process.wait() for _ in range(2000)))
            while len(os.listdir("/proc/self/fd")) < 2000 and not waits.done():
                await asyncio.sleep(0.05)
            await process.close_stdin()
            print([result.exit_code for result in await waits].count(0))
        asyncio.run(main())
    """
    assert subprocess.check_output([sys.executable, "-c", script, box.id], text=True) == "2000\n"
