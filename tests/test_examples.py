"""Each example runs in its quick mode, as a user would run it, and prints a result that a broken one would not.

The noise is secret, so each floor is well below the usual figure, which is in a comment. Guessing a digit gives 0.1.
"""

import csv
import re
import runpy
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import hf_hub_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests import warm
from tests.gradients.test_pretrained import download

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, *arguments):
    """Returns what the example printed, and what it logged."""
    command = [warm.python(), EXAMPLES / f"{name}.py", *arguments, "--quick"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert "slower loop" not in done.stderr
    return done.stdout, done.stderr


def run_privately(name, *arguments):
    printed, logged = run(name, *arguments)
    assert re.search(r"DifferentialPrivacy: .* for epsilon 3 ", logged), logged
    return printed


def number(pattern, text):
    """The last number that stands in place of the `#` in `pattern`."""
    return float(re.findall(pattern.replace("#", r"(\d+(?:\.\d+)?(?:e[-+]\d+)?)"), text)[-1])


def test_every_example_is_run():
    tested = {name.removeprefix("test_") for name in globals()} | {"audit", "fashion_mnist"}  # tested elsewhere
    assert {path.stem for path in EXAMPLES.glob("*.py")} <= tested


@pytest.mark.slow
def test_quick_start():
    printed = run_privately("quick_start")
    assert number("accuracy #", printed) > 0.65  # 0.85
    assert 2.9 < number("epsilon = #", printed) <= 3


@pytest.mark.slow
def test_private_gan():
    printed = run_privately("private_gan")
    assert "72 of 72 steps on the graph method" in printed
    assert number("accuracy #", printed) > 0.65  # 0.86


@pytest.mark.slow
def test_class_token():
    printed = run_privately("class_token")
    assert number("differ by #", printed) < 1e-5
    assert number("accuracy #", printed) > 0.35  # 0.61


@pytest.mark.slow
def test_compare_settings():
    rows = [line.split(" | ") for line in run("compare_settings")[0].splitlines() if line.startswith("| `")]
    accuracy = {(row[0].strip("| `"), float(row[1]), int(row[2])): float(row[5]) for row in rows}
    noise = {int(row[2]): float(row[4]) for row in rows}
    assert len(accuracy) == 9 and noise[64] < noise[256] < noise[1024]
    for mode in "flat", "per_layer", "automatic", "adaptive":
        assert accuracy[mode, 1, 256] > 0.35  # 0.65 to 0.87
    assert accuracy["flat", 100, 256] < accuracy["flat", 1, 256]  # 0.1: a bound far above the norms only adds noise


@pytest.mark.slow
def test_engine_alone():
    printed, _ = run("engine_alone")
    assert number("accuracy #", printed) > 0.55  # 0.68
    assert re.search(r"with labels \[(\d), \1\]", printed) and 0.8 < number("cosine #", printed) < 1


@pytest.mark.slow
def test_federated():
    printed, _ = run("federated")
    spent = re.findall(r"16 steps, epsilon (\S+)", printed)
    assert len(spent) == 2 and all(2.9 < float(epsilon) <= 3 for epsilon in spent)
    assert number("# private", printed) > 0.6 and number("# without privacy", printed) > 0.85  # 0.82 and 0.92


@pytest.mark.slow
def test_mislabelled():
    assert number("AUROC #", run("mislabelled")[0]) >= 0.9


@pytest.mark.slow
def test_ragged_bags():
    assert number("accuracy #", run_privately("ragged_bags")) > 0.72  # 0.85, where guessing gives about 0.5


@pytest.mark.slow
def test_user_level():
    printed = run_privately("user_level")
    assert "one person" in printed and "480 such units: 8 steps" in printed
    assert number("accuracy #", printed) > 0.5  # 0.75


@pytest.mark.slow
def test_study():
    printed, _ = run("study")
    assert "one patient" in printed and "a ward with" not in printed and "surgery" in printed
    assert number("exactly #", printed) > 0.65  # 0.75
    assert "| test AUROC | Evaluation |" in next(Path().glob("study-*/privacy.md")).read_text()


@pytest.mark.slow
def test_rare_class():
    rows = [line.strip("| ").split(" | ") for line in run("rare_class")[0].splitlines()[2:]]
    recall = {row[0]: float(row[2]) for row in rows}
    assert len(recall) == 6 and recall["Sampler weight 32"] > recall["Nothing"] + 0.2  # 0.8 and 0


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("private", [True, False])
def test_sharded_lm(private):
    """At full size this takes minutes. A local folder of the model's name comes before the hub, and has a small one."""
    name = "distilbert/distilgpt2"
    config, tokenizer = download(AutoConfig, name, n_layer=2, n_embd=48), download(AutoTokenizer, name)
    AutoModelForCausalLM.from_config(config).save_pretrained(name)
    tokenizer.save_pretrained(name)
    printed = run_privately("sharded_lm") if private else run("sharded_lm", "--no-privacy")[0]
    assert number("holds # of", printed) == 0.5
    assert number("perplexity #", printed) != number("perplexity .*, from #", printed)


@pytest.mark.slow
@pytest.mark.hub
def test_sft_by_person():
    download(AutoConfig, "distilbert/distilgpt2")
    printed, _ = run("sft_by_person")
    assert "(epsilon = 3, delta = 1e-05)-differential privacy for adding or removing one patient" in printed
    assert re.search(r"Patient has\s*\S", printed)
    assert number("perplexity #", printed) != number("perplexity .*, from #", printed)
    assert number("epsilon at least #", printed) < 3


@pytest.mark.slow
@pytest.mark.hub
def test_pretrained_cnn():
    download(SimpleNamespace(from_pretrained=hf_hub_download), "timm/resnet18.a1_in1k", filename="model.safetensors")
    assert number("accuracy #", run_privately("pretrained_cnn")) > 0.3  # 0.65


@pytest.mark.slow
@pytest.mark.hub
def test_text_classification(tmp_path):
    download(AutoConfig, "sentence-transformers/all-MiniLM-L6-v2")
    words = {1: ["wonderful", "so moving", "great", "lovely"], 0: ["boring", "terrible", "bad", "awful"]}
    rows = [f"{label}\t{word}, this {kind}" for label in words for word in words[label] for kind in ("film", "movie")]
    (saved := tmp_path / "reviews.tsv").write_text("\n".join(["label\tsentence", *rows]))
    assert number("accuracy #", run_privately("text_classification", saved, saved)) >= 0.75


@pytest.fixture(scope="module")
def read_text():
    read = runpy.run_path(str(EXAMPLES / "text_classification.py"))["read"]

    def write_and_read(content, *options):
        (path := Path("data.tsv")).write_bytes(content.encode() if isinstance(content, str) else content)
        return read(path, ("0", "1"), *options)

    return write_and_read


@pytest.mark.parametrize(
    "content",
    [
        'a "fine" café\t1\ndull\t0',
        '\ufeffsentence\tlabel\r\na "fine" café\t1\r\n\r\n\t\r\ndull \t0 \r\n',
        '"text"\t"label"\n"a ""fine"" café"\t"1"\n"dull"\t"0"\n',
        'id\tLabel\tsource\tText\n0\t1\tweb\ta "fine" café\n1\t0\t\tdull\n',
        'review\tlabel\t\na "fine" café\t1\t\ndull\t0\n',
        '1\ta "fine" café\n0\tdull\n',
    ],
    ids=["plain", "from windows", "quoted", "more columns", "another name", "label first"],
)
def test_the_text_example_reads_a_tsv_as_people_save_it(read_text, content):
    assert read_text(content) == [('a "fine" café', 1), ("dull", 0)]


def test_the_text_example_reads_quotation_marks_either_way(read_text):
    assert read_text('"two\nlines"\t1\n') == [("two\nlines", 1)]
    assert read_text('"so it began\t1\n', csv.QUOTE_NONE) == [('"so it began', 1)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("fine\t1\ndull,0\n", "line 2: expected a text, a tab and one of"),
        ("fine\t1\ndull\t2\n", "line 2: expected"),
        ("7\t1\tfine\n", "need a header"),
        ("sentence\tlabel\n", "has no line with a text"),
        ("", "has no line with a text"),
        ("title\tbody\tlabel\na\tb\t1\n", "needs one column"),
        ('"so it began\t1\nand so it ended"\t0\n', "--no-quoting"),
        ("café\t1".encode("utf-16"), "UTF-8"),
    ],
)
def test_the_text_example_names_what_it_cannot_read(read_text, content, message):
    with pytest.raises(SystemExit, match=message):
        read_text(content)
