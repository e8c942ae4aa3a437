import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from ams_addon import UserError
from ams_bench.recipes.parsing import parse_yaml
from ams_bench.recipes.pieces import catalogue, read_recipe
from ams_bench.recipes.schema import full_schema, make_config
from ams_bench.recipes.sections import keys_of
from ams_bench.reproduce.experiments import Experiment, listing


def config_of(recipe, *assignments):
    return make_config(read_recipe(str(recipe), assignments).settings())


def test_every_recipe_is_valid_and_survives_being_written_out():
    for name in catalogue():
        config = config_of(name)
        assert make_config(yaml.safe_load(yaml.safe_dump(config.settings()))) == config
        assert (config.options("ams") is not None) == ("ams" in name.split("-") or name == "cifar10-best")


def test_every_row_of_every_experiment_is_valid():
    names = [name for name, _ in listing().rows]
    assert {f"table{n}" for n in (*range(1, 15), "A1", "A2", "A3", "A4")} | {"figureA2", "figureA3", "figureA4"} < set(
        names
    )
    for experiment in map(Experiment.named, names):
        assert len({row.label for row in experiment.rows}) == len(experiment.rows)
        for row in experiment.rows:
            assert len(row.paper) <= len(experiment.columns) and (row.recipe or row.paper)
            for recipe in filter(None, (row.recipe, row.init, row.surrogate)):
                config_of(recipe, *row.set)


def test_the_papers_settings():
    config = config_of("cifar10-trades-ams")
    assert (config.model, config.epochs, config.batch_size, config.eps) == ("preactresnet18", 200, 128, 8 / 255)
    assert (config.optimizer.lr, config.optimizer.weight_decay, config.schedule.milestones) == (0.1, 5e-4, (0.5, 0.75))
    assert (config.options("trades"), config.ams.weight, config.attack.steps) == ({"beta": 6}, 0.5, 10)
    assert config_of("svhn-pgd-l2").threat.default_step == pytest.approx(15 / 255)
    assert [config_of(f"cifar10-{base}-awp").awp.gamma for base in ("pgd", "trades")] == [0.01, 0.005]
    assert [config_of(f"cifar100-trades-{parts}").s2o.diagonal for parts in ("s2o", "awp-s2o")] == [0.2, 0.02]


CLEAN = "extends: cifar10-pgd-ams\nnorm: Linf\neps: 0.01568627450980392\noptimizer:\n  lr: 0.001\n"
TYPED = "# é\nextends: cifar10-pgd-ams\nnorm: linf \neps: 4/255\noptimizer: {lr: 1e-3}\n\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_recipes_as_people_save_and_type_them(tmp_path, encoding, line_end):
    (tmp_path / "clean.yaml").write_text(CLEAN)
    (tmp_path / "Typed.YML").write_bytes(TYPED.replace("\n", line_end).encode(encoding))
    typed_on_the_command_line = config_of("cifar10-pgd-ams", "eps = 4/255", "optimizer.lr=1e-3", "norm=L_inf")
    assert config_of(tmp_path / "Typed.YML") == config_of(tmp_path / "clean.yaml") == typed_on_the_command_line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cifar10-trade-ams"], "Did you mean 'cifar10-trades-ams'"),
        (["cifar10-pgd", "epoch=3"], "Did you mean 'epochs'"),
        (["cifar10-pgd-ams", "ams.wieght=1"], "Did you mean 'ams.weight'"),
        (["cifar10-pgd", "model=smal"], "Did you mean 'small'"),
        (["cifar10-pgd", "model=timm/resnet81"], "Did you mean 'resnet"),
        (["cifar10-pgd", "eps=8"], "8/255"),
        (["cifar10-pgd", "eps=0,03"], "not a number"),
        (["cifar10-pgd", "epochs=0"], "epochs"),
        (["cifar10-pgd", "epochs=yes"], "epochs"),
        (["cifar10-pgd", "epochs"], "KEY=VALUE"),
        (["cifar10-pgd", "schedule.milestones=[100,150]"], "fraction of the run"),
        (["cifar10-pgd", "trades.beta=1"], "method is pgd"),
        (["cifar10-pgd-awp", "awp.start=10"], "fraction"),
        (["cifar10-pgd", "version=2"], "Upgrade"),
        (["cifar10-advcl-slf-ams"], "makes none"),
    ],
)
def test_slips_are_named(arguments, message):
    with pytest.raises(UserError, match=message):
        config_of(*arguments)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(15)), "more than"),
        ("a: &a [*a]", "more than"),
        ("a: " + "[" * 5000, "nested|more than"),
        ("#" * 2**19, "larger than"),
        ("epochs: 1\nepochs: 2", "line 2.*repeated"),
        ("extends: bad.yaml", "extends itself"),
        ("epochs: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("", "key: value"),
    ],
    ids=range(8),
)
def test_files_beyond_the_limits_are_refused(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        config_of(tmp_path / "bad.yaml")


VALUES = st.text("0123456789.e-/[]{}:, abxyn~*&!'\"", max_size=12) | st.sampled_from(
    [".nan", ".inf", "9" * 400, "2001-13-45", "!!int x", "!!timestamp x", "!!bool x"]
)


@settings(max_examples=600)
@given(st.sampled_from([*keys_of(full_schema()), "extends", ""]), VALUES)
def test_any_assignment_gives_a_configuration_or_a_message(key, value):
    try:
        config = config_of("cifar10-pgd", f"{key}={value}")
    except UserError:
        return
    assert make_config(config.settings()) == config


@settings(max_examples=300)
@given(st.binary(max_size=40) | VALUES.map(str.encode))
def test_any_bytes_parse_or_give_a_message_that_names_the_file(content):
    try:
        parse_yaml(content, "recipe.yaml")
    except UserError as error:
        assert "recipe.yaml" in str(error)
