"""The package as users get it: installed outside the checkout, from a wheel and from a git URL."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.commands import LEARNING, ROOT, assert_learnt, read_results


def check_output(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def checkout(shards, tmp_path_factory):
    """The files that git would keep, in a repository of their own, with a packed set where the README puts one."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in check_output("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes((ROOT / name).read_bytes())
    (folder / "data_shards" / "omni").mkdir()
    (folder / "data_shards" / "omni" / "index.json").write_bytes((shards / "index.json").read_bytes())
    for git in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "all"],
    ):
        check_output("git", *git, cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_packs_and_trains(checkout, photos, small_flags, tmp_path, source):
    venv.create(tmp_path / "venv", symlinks=True)
    python = tmp_path / "venv" / "bin" / "python"
    requirement = f"git+{checkout.as_uri()}"
    if source == "wheel":
        check_output(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, checkout)
        (requirement,) = tmp_path.glob("*.whl")
    site = Path(check_output(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
    check_output(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {
        "engine",
        "data_shards",
        "nacre_kernels",
        "bin",
    }
    assert not (site / "data_shards" / "omni").exists()

    # The dependencies come from this environment. A path entry does not bring its editable checkout along.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    work = tmp_path / "work"
    work.mkdir()
    if source == "wheel":
        nacre, small = (python, "-E", site / "bin" / "nacre"), small_flags[: small_flags.index("--ridge-width")]
        train = (python, "-E", "-m", "engine.train")
        check_output(*train, "--shards", photos, *small_flags, *LEARNING, "--out", "run", cwd=work)
        assert_learnt(read_results(work / "run"))
        check_output(*nacre, "report", "run", cwd=work)  # whose templates are not Python
        check_output(*nacre, "learn", photos / "test", "--out", "birds", *small, cwd=work)
        check_output(*nacre, "learn", photos / "train", "--from", "birds", "--out", "birds2", cwd=work)
        assert '"bee"' in check_output(*nacre, "predict", "birds2", photos / "test" / "bee", "--csv", cwd=work)
        edited = check_output(*nacre, "classes", "birds2", "--rename", "bee", "wasp", "--out", "birds3", cwd=work)
        assert "12  wasp" in edited
    else:
        check_output(python, "-E", "-m", "data_shards.pack", photos, "data_shards/omni", cwd=work)
    where = check_output(
        python, "-E", "-c", "import engine, data_shards; print(engine.__file__, data_shards.__file__)", cwd=work
    )
    assert all(Path(file).is_relative_to(site) for file in where.split())
