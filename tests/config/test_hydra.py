"""Hydra's flags and defaults lists, and the released spellings that win over its habits."""

import subprocess
import sys
from pathlib import Path

import hydra
import pytest
import yaml
from hydra.core.config_store import ConfigStore

from hpsearch import api
from hpsearch.backends.registry import BACKENDS
from hpsearch.cli import main
from hpsearch.config import files
from hpsearch.config.compose import compose, load_settings, parse_arguments
from hpsearch.config.settings import DECLARED_DEFAULTS
from hpsearch.core.errors import InputError
from tests.builders import request

NODES = "search_config: {train_settings: {num_nodes: %d}}\n"
SECRET = "s3cr3tvalue0123456789"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    files.use_config_dir(None)


def write(texts, folder="mine", encoding="utf-8"):
    for name, text in texts.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(text.encode(encoding))


def settings(*arguments):
    return load_settings(parse_arguments(arguments))


def nodes(*arguments):
    return settings(*arguments).search_config.train_settings.num_nodes[0]


@pytest.fixture
def printed(capsys):
    def run(*arguments):
        assert main(arguments) == 0
        return capsys.readouterr().out

    return run


def test_cfg_job_prints_every_key_with_its_type_and_writes_nothing(printed):
    typed = ["search_config=llama/8b", "tp=1,2", "mbs=[4]", "engine.version=0.20", "cluster.time_limit=0:30:00"]
    config = yaml.safe_load(printed(*typed, "--cfg", "job"))
    train = config["search_config"]["train_settings"]
    assert (train["num_nodes"], train["tensor_parallel_sizes"], train["micro_batch_sizes"]) == (16, [1, 2], [4])
    assert (config["engine"]["version"], config["cluster"]["time_limit"]) == ("0.20", "0:30:00")
    assert config["wandb"]["enable"] is False and config["hardware"]["card"] == "${search_config.default_hardware}"
    assert "hydra" not in config and not list(Path().iterdir())
    for key in DECLARED_DEFAULTS:
        inner = config
        for name in key.split("."):
            inner = inner[name]


def test_what_cfg_job_prints_is_a_config_that_means_the_same(printed):
    typed = ["search_config=gpt3/13b", "engine=megatron", "pp=2,4", "engine.command=run ${HOME}/a.py --tp {tp}"]
    write({"saved.yaml": printed(*typed, "-c", "job")})
    again = settings("-cd", "mine", "-cn", "saved", "search_config=gpt3/13b")
    assert dict(again) | {"has_inference_settings": 0} == dict(settings(*typed)) | {"has_inference_settings": 0}


def test_cfg_takes_a_part_a_package_and_resolve(printed):
    assert list(yaml.safe_load(printed("--cfg", "hydra"))) == ["hydra"]
    whole = yaml.safe_load(printed("--cfg=all", "cluster=slurm"))
    assert whole["hydra"]["runtime"]["choices"]["cluster"] == whole["cluster"]["type"] == "slurm"
    assert printed("--cfg", "job", "--resolve", "-p", "hardware") == "# @package hardware\ncard: local\n"
    assert printed("--cfg", "job", "--package", "num_nodes", "search_config=gpt3/7b") == "16\n"


@pytest.mark.parametrize("flags", [["--cfg", "job"], ["--cfg", "all", "--resolve"], ["--info"]])
@pytest.mark.parametrize(
    "argument",
    [
        f"cluster.environment.HF_TOKEN={SECRET}",
        f"cluster.environment={{MY_PASSWORD:{SECRET}}}",
        f"cluster.setup=[export WANDB_API_KEY={SECRET}]",
        f"engine.command=[train.py,--hf-token,{SECRET}]",
        f"mlflow.tracking_uri=https://me:{SECRET}@example.org",
        "wandb.project=${oc.env:SOME_TOKEN}",
    ],
)
def test_no_secret_is_printed(printed, monkeypatch, flags, argument):
    if "oc.env" in argument:
        monkeypatch.setenv("SOME_TOKEN", SECRET)
    output = printed(argument, "cluster.environment.NCCL_DEBUG=INFO", *flags)
    assert SECRET not in output and "NCCL_DEBUG: INFO" in output


def test_info_names_the_files_in_order(printed):
    write({"config.yaml": "defaults: [{cluster: slurm}]", "cluster/Slurm.yml": "partition: p"})
    output = printed("-cd", "mine", "--info", "defaults")
    assert output.index("gpt3/tiny.yaml") < output.index("mine/cluster/Slurm.yml") < output.index("mine/config.yaml")


@pytest.mark.parametrize(
    ("flags", "name", "order", "expected"),
    [
        ("--config-dir mine --config-name Exp", "exp.yml", "[_self_, {search_config: gpt3/7b}]", 16),
        ("-cd mine -cn exp.yaml", "EXP.YAML", "[{search_config: gpt3/7b}, _self_]", 3),
        ("-cd mine -cn runs/exp", "runs/exp.yaml", "[{search_config: gpt3/7b}]", 3),
        ("-cd mine -cn exp", "exp.yaml", "[config, {override search_config: gpt3/7b}, _self_]", 3),
        ("-cp mine", "config.yaml", "[_self_, {search_config: gpt3/7b}]", 16),
        ("-cd mine", "config.yaml", "[_self_, {search_config: gpt3/7b}]", 3),  # as in the release
    ],
)
def test_self_says_whether_a_primary_config_outranks_its_groups(flags, name, order, expected):
    write({name: f"defaults: {order}\n{NODES % 3}"})
    assert settings(*flags.split()).search_config_value == "gpt3/7b"
    assert (nodes(*flags.split()), nodes(*flags.split(), "num_nodes=5")) == (expected, 5)
    assert request(*request(*flags.split()).deployment.arguments) == request(*flags.split())


def test_a_primary_config_can_build_on_the_users_config_yaml():
    write(
        {
            "config.yaml": "defaults: [{cluster: bcm}, {search_config: gpt3/7b}]\nstrategy: grid",
            "exp.yaml": "defaults: [config, {override cluster: local}]",
            "alone.yaml": "action: plan",
        }
    )
    built, alone = settings("-cd=mine", "-cn=exp"), settings("-cd=mine", "-cn=alone")
    assert (built.cluster.type, built.strategy, built.search_config_value) == ("local", "grid", "gpt3/7b")
    assert (alone.action, alone.strategy, alone.search_config_value) == ("plan", "guided", "gpt3/tiny")


@pytest.mark.parametrize(
    "text", ["defaults: [{hardware: h100}]", "defaults: [{override hardware: H100}]", "hardware: h100"]
)
def test_a_file_names_the_card_and_the_command_line_replaces_it_whole(text):
    write({"config.yaml": text})
    assert request("-cd", "mine").job.hardware.device == request("hardware=h100").job.hardware.device
    assert request("-cd", "mine", "hardware=v100").job.hardware.device == request("hardware=v100").job.hardware.device


@pytest.mark.parametrize("plus", ["", "+", "++"])
def test_a_group_of_the_users_own_overrides_other_groups(plus):
    experiment = "# Ours.\n# @package _global_\ndefaults:\n- override /search_config: llama/8b\n- /hardware: h100\n"
    write({"experiment/big.yaml": experiment + "- override /cluster: slurm\n" + NODES % 7})
    chosen = settings("-cd", "mine", f"{plus}experiment=big", f"{plus}cluster=local", f"{plus}strategy=tpe")
    assert (chosen.search_config_value, chosen.hardware.card, chosen.cluster.type) == ("llama/8b", "h100", "local")
    assert (chosen.search_config.train_settings.num_nodes, chosen.strategy) == ((7,), "tpe")
    assert chosen.mlflow.experiment is None


def test_a_listed_group_is_chosen_replaced_deleted_or_optional():
    write({f"site/{name}.yaml": f"# @package _global_\n{NODES % count}" for name, count in (("a", 2), ("b", 3))})
    write({"config.yaml": "defaults: [{site: a}, {optional local: mine}, {optional cluster: none_such}]"})
    choices = ([], ["site=b"], ["site=[b,a]"], ["~site"], ["site=null"])
    assert [nodes("-cd", "mine", *choice) for choice in choices] == [2, 3, 2, 1, 1]
    assert settings("-cd", "mine").cluster.type == "local"


@pytest.mark.parametrize("base", ["7b", "gpt3/7b", "gpt3/7b@_here_", "/search_config/gpt3/7b"])
def test_a_preset_builds_on_another_and_chooses_groups(base):
    text = f"defaults: [{base}, {{/engine: megatron}}, {{override /cluster: slurm}}]\ntrain_settings: {{num_nodes: 2}}"
    write({"search_config/gpt3/ours.yaml": text})
    chosen = settings("-cd", "mine", "search_config=gpt3/ours")
    train = chosen.search_config.train_settings
    assert (train.model_size_in_b, train.num_nodes) == (7, (2,))
    assert (chosen.engine.name, chosen.cluster.type) == ("megatron", "slurm")


@pytest.mark.parametrize("header", ["", "# @package _group_\n", "# @package cluster\n", "# @author A. N. Other\n"])
def test_a_cluster_builds_on_another(header):
    write({"cluster/a.yaml": "partition: a\nqos: high", "cluster/b.yaml": f"{header}defaults: [a]\npartition: b"})
    cluster = settings("-cd", "mine", "cluster=b").cluster
    assert (cluster.type, cluster.partition, cluster.qos) == ("slurm", "b", "high")


def test_a_registered_backend_needs_no_file_and_a_users_file_need_not_name_it(monkeypatch):
    monkeypatch.setitem(BACKENDS, "other", BACKENDS["local"])
    assert compose(parse_arguments(["cluster=Other"])).job["cluster"]["type"] == "other"
    write({"cluster/other.yaml": "max_jobs: 2"})
    cluster = compose(parse_arguments(["-cd=mine", "cluster=other"])).job["cluster"]
    assert (cluster["type"], cluster["max_jobs"]) == ("other", "2")


def test_a_trainers_config_in_cp1252_is_the_same_as_in_utf8():
    def production(encoding):
        Path("a.toml").write_text('# réglages\n[job]\ndescription = "café – €"\n', encoding)  # noqa: RUF001
        asked = request("search_config=llama/8b", "hardware=h100", "engine=torchtitan", "production.config=a.toml")
        return asked.deployment.production, any("a.toml is not UTF-8" in note for note in asked.deployment.notes)

    clean, is_warned = production("utf-8")
    assert production("cp1252") == (clean, True) and not is_warned and "café" in clean.recipe.config


def test_a_card_builds_on_another():
    write({"hardware/ours.yaml": "defaults: [h100, _self_]\npeak_tflops: {bf16: 900}"})
    typed = request("hardware=h100", "peak_tflops.bf16=900")
    assert request("-cd", "mine", "hardware=ours").job.hardware.device == typed.job.hardware.device


def test_a_tilde_restores_a_keys_default():
    text = "defaults: [{cluster: slurm}]\ncluster: {environment: {A: 1, B: 2}}\nhardware: {card: h100, memory_gb: 9}"
    write({"config.yaml": text})
    chosen = settings("-cd", "mine", "~cluster", "~cluster.environment.A", "~memory_gb=9")
    assert (chosen.cluster.type, chosen.cluster.environment, chosen.hardware.model_extra) == ("local", {"B": "2"}, {})
    assert nodes("search_config=gpt3/7b", "~num_nodes") == 1
    assert not settings("~inference_settings").has_inference_settings


def test_hydras_interpolations_resolve_and_its_own_keys_have_no_effect():
    folder = "${hydra:runtime.cwd}/${hydra:runtime.choices.cluster}/${now:x}"
    chosen = request(f"base_results_dir={folder}", "hydra.run.dir=out", "hydra/job_logging=none", "hydra.mode=MULTIRUN")
    assert chosen.folder == Path.cwd() / "local/x/gpt3/tiny" and "only --multirun sweeps" in chosen.deployment.notes[0]


def test_an_empty_section_a_missing_value_and_a_merge_key_are_read_as_in_the_release():
    text = "wandb: &on {enable: true}\nmlflow: {<<: *on, experiment: 0.20}\ntrials:\nstrategy: ???\nhardware:\n"
    write({"config.yaml": text})
    chosen = settings("-cd", "mine", "production=null")
    assert (chosen.mlflow.enable, chosen.mlflow.experiment) == (True, "0.20")
    assert (chosen.trials, chosen.strategy, chosen.hardware.card) == (settings().trials, "guided", "local")


@pytest.mark.parametrize(("word", "encoding"), [("é", "utf-8-sig"), ("表é", "utf-16"), ("é€", "cp1252")])
def test_a_path_as_windows_saves_it_names_the_same_folder(word, encoding):
    write({"config.yaml": f"# {word}\r\nbase_results_dir: {word}_out  # {word}\r\n"}, encoding=encoding)
    assert main(["-cd", "mine", "action=plan", "hardware=a100"]) == 0
    assert sorted(map(bytes, Path().iterdir())) == sorted([b"mine", f"{word}_out".encode()])
    assert any("is not UTF-8" in note for note in request("-cd", "mine").deployment.notes) == ("utf" not in encoding)


@pytest.mark.parametrize(("word", "encoding"), [("実行可能、表", "shift_jis"), ("да", "cp1251")])
def test_another_code_page_is_harmless_in_a_comment_and_is_pointed_out_in_a_value(word, encoding):
    write({"config.yaml": f"# {word}\r\nstrategy: grid  # {word}\r\n"}, encoding=encoding)
    asked = request("-cd", "mine")
    assert asked.limits.strategy == "grid" and not any("UTF-8" in note for note in asked.deployment.notes)
    write({"config.yaml": f"base_results_dir: {word}\r\n"}, encoding=encoding)
    assert any("text of base_results_dir is read as" in note for note in request("-cd", "mine").deployment.notes)


@pytest.mark.parametrize(
    ("text", "arguments", "words"),
    [
        ("", "-cn other", "--config-name=other is not known"),
        ("", "--cfg nope", "invalid choice"),
        ("", "--cfg job -p nope", "has no nope"),
        ("", "--cfg job nope=1", "nope is not a known key"),
        ("", "--resolve", "only with --cfg"),
        ("", "-m --cfg job", "not allowed with"),
        ("", "-cd", "expected one argument"),
        ("", "--shell-completion", "does not offer"),
        ("", "~nope", "no such key"),
        ("", "~strategy=grid", "its value is guided"),
        ("", "trials=[1]", "it is a section"),
        ("", "engine.knobs={a:b}", "engine.knobs={'a': 'b'} is not allowed"),
        ("", "cluster=../config", "Allowed: bcm, kubernetes, local, slurm, ssh"),
        ("", "engine=it's", "engine=it's is not known"),
        ("action: search", "hardware=a100,h100", "add --multirun"),
        ("", "tp=range(1,3)", "add --multirun"),
        ("", "logs=${a", "cannot be resolved"),
        ("defaults: cluster", "", "config.yaml: defaults must be a list"),
        ("defaults: [{cluster: nope}]", "", "cluster=nope is not known"),
        ("defaults: [{cluster: null}]", "", "exactly one cluster"),
        ("defaults: [{cluster: [local, slurm]}]", "", "exactly one cluster"),
        ("defaults: [{cluster: {a: b}}]", "", "cannot be composed"),
        ("defaults:\n- search_config: ???", "", "You must specify 'search_config'"),
        ("defaults: [{hardware: z9}]", "", "hardware=z9 is not known"),
        ("defaults: [{nope: a}]", "", "no folder nope"),
        ("defaults: [nope]", "", "Could not load 'nope'"),
        ("defaults: [config]", "", "circle"),
        ("search_config: gpt3/7b", "", "choose it in the defaults list"),
    ],
)
def test_bad_input_is_named(capsys, text, arguments, words):
    write({"config.yaml": text or "action: plan"})
    assert main(["-cd", "mine", *arguments.split()]) == 2
    assert words in capsys.readouterr().err and not Path("results").exists()


@pytest.mark.parametrize("argument", ["colour=red", "warmup_ratio=0.1", "lr=1", "num_epochs=3", "hardware=gaudi"])
def test_no_hint_is_given_unless_a_name_is_close(argument):
    with pytest.raises(InputError) as refusal:
        request(argument)
    assert "Did you mean" not in str(refusal.value)


def test_a_program_that_uses_hydra_itself_can_call_the_api(monkeypatch):
    monkeypatch.setitem(ConfigStore.instance().repo, "config.yaml", None)
    ConfigStore.instance().store(name="config", node={"theirs": 1})
    write({"config.yaml": NODES % 2})
    with hydra.initialize(version_base="1.3", config_path=None):
        best = api.plan("gpt3/tiny", {"hardware": "a100", "gpus_per_node": 1}, config_dir="mine")[0]
        assert hydra.compose("config") == {"theirs": 1}
    assert best.tp * best.pp * best.dp == 2


@pytest.mark.parametrize(
    ("argument", "unused"), [("--help", {"hydra", "pandas", "pydantic"}), ("--cfg=job", {"pandas"})]
)
def test_slow_libraries_are_not_imported(argument, unused):
    code = f"import sys; from hpsearch.cli import main; main([{argument!r}]); print(*sys.modules)"
    run = subprocess.run(
        [sys.executable, "-c", code], cwd=files.CONF.parent, capture_output=True, text=True, check=True
    )
    assert not unused & set(run.stdout.splitlines()[-1].split())
