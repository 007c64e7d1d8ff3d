import pytest

from autotune.config import load_config
from autotune.errors import UsageError

CLEAN = "schema: 1\nnum_workers: 10\nbucket_cap_mb: 0.5\nprecision: bf16\nstatic_graph: true\n"
MEANT = {"num_workers": 10, "bucket_cap_mb": 0.5, "precision": "bf16", "static_graph": True}


@pytest.fixture
def load(tmp_path):
    def read(content):
        path = tmp_path / "config.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"# r\xe9glages\n{CLEAN}".encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", " \t\n"),
        CLEAN.replace(" ", "\xa0"),
        CLEAN.upper(),
        CLEAN.title(),
        CLEAN.replace("_", "-"),
        *(CLEAN.replace("true", word) for word in ("yes", "on", "'Yes'", '"true"', "tRue")),
        *(CLEAN.replace("10", number) for number in ('"10"', "10.0", "010", "1e1", "' 10 '")),
        CLEAN.replace("0.5", "'0.5'").replace("schema: 1", "schema: '1'"),
        '{\n\t"num_workers": 10, "bucket_cap_mb": 5e-1, "precision": "bf16", "static_graph": true}',
    ],
)
def test_a_config_as_people_save_it_reads_as_the_clean_one(load, content):
    assert repr(load(content)) == repr(MEANT)


def test_an_empty_config_changes_nothing(load):
    assert load("# nothing yet\n") == {}


def test_the_scripts_own_flags_keep_their_spelling(load):
    assert load("Script-Args: {Tile-Size: Big}") == {"script_args": {"Tile-Size": "Big"}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("num_worker: 2", "Did you mean `num_workers`"),
        ("colour: red", "The keys are"),
        ("num_workers: 2\nnum_workers: 4", "line 2: `num_workers` is set twice"),
        ("num_workers: 2\nNum-Workers: 4", "`num_workers` is set twice"),
        ("num_workers: -1", "`num_workers` must be a whole number"),
        ("num_workers: 2.5", "not 2.5"),
        ("num_workers: yes", "not True"),
        ("num_workers: 1:30", "not '1:30'"),
        ("num_workers:", "not empty"),
        ("bucket_cap_mb: 0,5", "not '0,5'"),
        ("bucket_cap_mb: .nan", "positive number"),
        ("precision: int8", "fp32, tf32, bf16, fp16"),
        ("num_workers: 0\nprefetch_factor: 4", "`prefetch_factor`: it needs workers"),
        ("schema: 2", "reads schema 1"),
        ("- num_workers", "a mapping"),
        ("num_workers: [", "config.yaml, line"),
        ("a: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        (bytes(range(256)), "not a YAML or JSON file"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(load, content, message):
    with pytest.raises(UsageError) as raised:
        load(content)
    assert message in str(raised.value)


def test_a_missing_config_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"nowhere\.yaml: No such file"):
        load_config(tmp_path / "nowhere.yaml")
