import subprocess
import sys
from pathlib import Path

import pytest

import embryo_dist
from embryo_dist.cli import main
from embryo_dist.config.commands import COMMANDS, parse
from embryo_dist.config.describing import describe
from embryo_dist.config.schema import read_yaml

ROOT = Path(__file__).parents[1]


def test_help_imports_nothing_heavy():
    script = (
        "import contextlib, sys; from embryo_dist.cli import COMMANDS, main\n"
        "for name in COMMANDS:\n"
        "    with contextlib.suppress(SystemExit): main([*name.split(), '--help'])\n"
        "assert not {'torch', 'pandas', 'numpy'} & set(sys.modules)"
    )
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert shown.count("usage: embryo-dist") == len(COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_is_a_function_whose_options_are_all_described(name):
    assert callable(getattr(embryo_dist, COMMANDS[name].function))
    assert all(option.help[:1].strip() for option in describe(COMMANDS[name].options_class()))


def test_flags_override_the_file_wherever_they_stand(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("c.yaml").write_text(
        "data: S\nout: R\nbatch-size: 32\nlr: 1e-4\nseed: 3\npositive: yes\npretrained: no\n"
    )
    _, config = parse(["train", "--seed", "4", "--config", "c.yaml", "--unfreeze", "2"])
    assert (config.batch_size, config.lr, config.seed, config.unfreeze) == (32, 1e-4, 4, 2)
    assert (config.positive, config.pretrained, config.out) == ("yes", False, tmp_path / "R")


@pytest.mark.parametrize(
    ("arguments", "file", "message"),
    [
        ("trian", "", "did you mean train?"),
        ("train --data S", "", "--out is required"),
        ("train --data S --out R --temprature 1", "", "did you mean --temperature?"),
        ("train --data S --out R --temperature 0", "", "greater than 0"),
        ("train --data S --out R --head mpl", "", "'mlp', 'kmeans' or 'rff'"),
        ("train --config c.yaml", "epocs: 3", "did you mean epochs?"),
        ("train --config c.yaml", "epochs: [3", "not valid YAML"),
        ("train --data S --out R --gpus 2", "", "an option of submit"),
        ("sweep --config tune/paya.yaml", "", "an option of study"),
        ("submit train --data S", "", "put `--` before"),
        ("sweep --config tune/jiont.yaml", "", "did you mean tune/joint.yaml?"),
        ("export --out R", "", "export needs RUN"),
        ("export A B --out R", "", "no place for 'B'"),
        ("recipes --out c.yaml/inside", "", "c.yaml is a file"),
        ("train --config missing.yaml", "", "missing.yaml: No such file"),
    ],
)
def test_a_mistake_gets_one_line(arguments, file, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("c.yaml").write_text(file)
    assert main(arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_shipped_recipes_are_found_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert read_yaml(Path("tune/joint.yaml")) == read_yaml(ROOT / "tune" / "joint.yaml")


def test_recipes_are_copied_out_and_never_over_an_edit(tmp_path):
    assert main(["recipes", "--out", str(tmp_path)]) == 0
    shipped = [
        file.relative_to(ROOT) for name in ("cluster", "shards", "tune") for file in (ROOT / name).iterdir()
    ]
    assert all((tmp_path / file).read_bytes() == (ROOT / file).read_bytes() for file in shipped)
    (tmp_path / "tune/joint.yaml").write_text("trials: 3")
    (tmp_path / "tune/head.yaml").unlink()
    assert embryo_dist.copy_recipes(embryo_dist.RecipesConfig(out=tmp_path)) == [tmp_path / "tune/head.yaml"]
    assert (tmp_path / "tune/joint.yaml").read_text() == "trials: 3"


@pytest.mark.parametrize(
    ("options", "message"),
    [({"dta": "S"}, "did you mean data"), ({"data": "S", "temperature": 0}, "greater than 0")],
)
def test_python_gets_the_same_sentences(options, message):
    with pytest.raises(embryo_dist.UserError, match=message):
        embryo_dist.TrainConfig(out="R", **options)
