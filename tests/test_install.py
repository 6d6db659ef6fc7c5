"""The package works away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def test_a_folder_named_dsec_beside_a_script_does_not_hide_the_package(tmp_path):
    (tmp_path / "dsec").mkdir()
    assert run(sys.executable, "-c", "import dsec; print(dsec.Spec.__name__)", cwd=tmp_path) == "Spec\n"


def test_an_install_from_a_git_url_boots_a_vm(prebuilt_home, tmp_path):
    repository, venv = tmp_path / "repository", tmp_path / "venv"
    for name in run("git", "-c", "safe.directory=*", "ls-files", "-z", cwd=CHECKOUT).split("\0"):
        if (CHECKOUT / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, repository / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "test"]):
        run("git", *command, cwd=repository)

    # The dependencies are borrowed, so that nothing is downloaded. Their folder's own .pth files are not read.
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip = [
        venv / "bin/python",
        "-m",
        "pip",
        "install",
        "-q",
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
    ]
    run(*pip, "--ignore-installed", f"git+file://{repository}", cwd=tmp_path)
    shutil.rmtree(repository)

    for travels in ("dsec_images/base/image.json", "dsec_images/kernel/build", "dsec_vmm/agent/dsec-agent"):
        assert (packages / travels).is_file()
    where = run(venv / "bin/python", "-c", "import dsec_sched; print(dsec_sched.__file__)", cwd=tmp_path)
    assert where.startswith(str(packages))
    try:
        command = ["run", "dsec/base", "--", "python3", "-c", "print(6*7)"]
        assert run(venv / "bin/dsec-vm", *command, cwd=os.sep, stdin=subprocess.DEVNULL) == "42\n"
    finally:
        run(venv / "bin/dsec-sched", "stop", cwd=os.sep)
