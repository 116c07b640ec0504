import subprocess
import sys


def run_dashboard():
    command = [sys.executable, "-m", "embryo_dist", "dashboard", "--wandb-project", "ivf"]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def test_saves_three_views_in_the_accounts_project(server):
    done = run_dashboard()
    assert (done.returncode, done.stderr) == (0, "")
    assert [(view["entityName"], view["projectName"], view["displayName"]) for view in server.views] == [
        ("clinic", "ivf", f"embryo-dist {name}") for name in ("training", "sweep", "throughput")
    ]
    assert done.stdout.count(f"{server.url}/clinic/ivf") == 3


def test_without_a_key_says_what_to_do(no_account):
    done = run_dashboard()
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "wandb login" in line
