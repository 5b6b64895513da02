"""The jobs that `--csv` and `--sweep` make, with inputs as ComfyUI declares them."""

import json
import tracemalloc
from contextlib import closing, nullcontext

import nodes
import pytest

from comfy_sear.cli.batch import Batch
from comfy_sear.cli.inputs import InputFiles
from comfy_sear.cli.plan import MOST_FAULTS, Plan
from comfy_sear.cli.table import open_table
from comfy_sear.cli.workflows import BadInput
from support.running import write
from support.workflows import node

CLASSES = {
    name: json.loads(json.dumps({"input": getattr(nodes, name).INPUT_TYPES()}))
    for name in ("KSampler", "CLIPTextEncode", "VAELoader")
}
CLASSES["VAELoader"]["input"]["required"]["vae_name"] = [["wan/crème.gguf", "a.gguf", "A.gguf"]]
WORKFLOW = {
    "3": node("KSampler", seed=1, steps=20, cfg=8, sampler_name="euler") | {"_meta": {"title": "KSampler"}},
    "6": node("CLIPTextEncode", text="as saved") | {"_meta": {"title": "Prompt"}},
    "9": node("VAELoader", vae_name="a.gguf"),
}
NO_FILES = InputFiles(lambda name: None, "own")
HEADS = "3.seed,Prompt.text,3.cfg,3.sampler_name"
FIRST, SECOND = '1234567,"a pan, hot; ""red""",3.5,heun', '2,"crème\n\n鍋",7,euler'
CLEAN = f"{HEADS}\n{FIRST}\n{SECOND}\n"
JOBS = [[1234567, 'a pan, hot; "red"', 3.5, "heun"], [2, "crème\n\n鍋", 7, "euler"]]
EUROPEAN = (
    '3.seed;Prompt.text;3.cfg;3.sampler_name\n1.234.567;"a pan, hot; ""red""";3,5;heun\n2;"crème\n\n鍋";7,0;euler'
)


@pytest.fixture
def plan(tmp_path):
    def jobs(table=None, *sweeps, settings=()):
        if table is not None:
            (tmp_path / "rows.csv").write_bytes(table.encode() if isinstance(table, str) else table)
        with nullcontext() if table is None else open_table(tmp_path / "rows.csv") as rows:
            return list(Plan([write(tmp_path / "a.json", **WORKFLOW)], settings, sweeps, rows).jobs(CLASSES, NO_FILES))

    return jobs


def values(jobs, *targets):
    return [[job.workflow[target[0]]["inputs"][target[2:]] for target in targets] for job in jobs]


SAVED = {
    "clean": CLEAN,
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons and decimal commas": EUROPEAN,
    "Excel's hint": f"sep=;\n{EUROPEAN}",
    "tabs": EUROPEAN.replace("hot;", "hot!").replace(";", "\t").replace("!", ";"),
    "empty rows": f"\n{HEADS}\n,,,\n{FIRST}\n  \n{SECOND}\n,,,\n\n",
    "a title": f'Pans for v2.final; 12" ones,,,\nFrom jobs.xlsx\n,,,\n{CLEAN}',
    "an empty first and last column": f",{HEADS},\n,{FIRST},\n,{SECOND},\n",
    "a remark beside the table": f"{HEADS},\n{FIRST},\n{SECOND},\n,,,,checked\n",
    "spaces": f'3.seed , Prompt.text, 3.cfg, 3.sampler_name \n{FIRST} \n 2, "crème\n\n鍋", 7, euler\n',
    "capitals and words": CLEAN.replace(HEADS, "3.Seed,PROMPT.TEXT,3.CFG,ksampler.Sampler Name").replace(
        "heun", "Heun"
    ),
    "formatted numbers": CLEAN.replace("1234567", '"1,234,567"').replace("\n2,", "\n2.00,").replace("3.5", "3.5E+00"),
    "two files joined": f"{HEADS}\n{FIRST}\n{HEADS}\n{SECOND}",
    "two of Excel's files joined by copy": f"\ufeff{HEADS}\r\n{FIRST}\r\n\ufeff{HEADS}\r\n{SECOND}\r\n\x1a",
    "two files joined, with hints": f"sep=,\n{HEADS}\n{FIRST}\nsep=,\n{HEADS}\n{SECOND}",
    "two files joined, spelt otherwise": f"{HEADS}\n{FIRST}\n{HEADS.upper()},\n{SECOND},",
    "spare rows of other lengths": f"No.,{HEADS},#by\n1,{FIRST},x\n2,{SECOND}\n3,,,,\n4,,,,,,,\n",
    "notes, spare rows and a footer": f"No.,{HEADS},#seed\n1,{FIRST},x\n2,{SECOND},\n3,,,,,\nSaved today,,,,,\n",
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_spreadsheets_save_it(form, plan):
    assert values(plan(SAVED[form]), "3.seed", "6.text", "3.cfg", "3.sampler_name") == JOBS


def test_one_column_needs_no_quotes_and_text_stays_text(plan):
    prompts = ["a pan, hot; red", "007", "=1+1", "TRUE", "Total", '12" pan', "see cat.png"]
    assert values(plan("\n".join(["6.text", *prompts])), "6.text") == [[prompt] for prompt in prompts]


def test_an_empty_cell_keeps_the_workflows_value_and_notes_are_recorded(plan, capsys):
    first, second = plan("Title\n\nclient,3.seed,6.text\nAda,5,\nBo,,a pan\nCy,,\n")
    assert first.record["values"] == {"3.seed": 5, "6.text": "as saved"} and first.record["row"] == 4
    assert second.record["values"] == {"3.seed": 1, "6.text": "a pan"} and second.record["notes"] == {"client": "Bo"}
    said = capsys.readouterr().err
    assert said.count("Column 'client' is not NODE.INPUT") == said.count("such as row 6, are left out") == 1


def test_a_row_has_the_number_that_excel_shows_which_hides_its_hint(plan):
    assert [job.record["row"] for job in plan("sep=;\n3.seed;6.text\n1;a")] == [2]


def test_notes_under_one_head_are_all_kept_and_may_name_an_input(plan):
    (job,) = plan("#by,3.seed,#by,#by\nAda,1,Bo,3.seed")
    assert job.record["notes"] == {"#by": "Ada", "#by-2": "Bo", "#by-3": "3.seed"}


def test_a_choice_is_found_as_another_system_spells_it(plan):
    jobs = plan("9.vae_name\nWan\\cre\u0300me.gguf\nA.gguf\n")
    assert values(jobs, "9.vae_name") == [["wan/crème.gguf"], ["A.gguf"]]


@pytest.mark.parametrize(
    "table, cause",
    [
        ("", "no row of NODE.INPUT heads"),
        ("seed,prompt\n1,a pan", "no row of NODE.INPUT heads"),
        (f"{HEADS}\n,,,\n", "no rows below its header"),
        (CLEAN.encode("cp1252", "replace"), 'save it as "CSV UTF-8"'),
        (CLEAN.encode("utf-16"), 'save it as "CSV UTF-8"'),
        ("3.sed,6.text\n1,a", "Did you mean 'seed'"),
        ("3.seed,Promt.text\n1,a", "Did you mean 'Prompt'"),
        ("3.seed,3.Samplr Nme\n1,heun", "write it as NODE.INPUT"),
        ("seed,6.text\n1,a", "column 'seed' .* write it as NODE.INPUT"),
        ("3.seed,KSampler.seed\n1,2", "sets the same input"),
        ("3.seed,6.text\n1,a pan, hot", "row 2 .* 3 cells under 2 heads"),
        ("3.seed,6.text\n1,a pan\nhot", "row 3 .* 1 cell under 2 heads"),
        ('3.seed,6.text\n1,"a pan\n2,a pot', "row 2 .* end a quoted text with a quote"),
        ("6.text,#by\na pan,Ada\n#by,6.text\nBo,a pot", "row 3 .* another header"),
        ("6.text,#by\na pan,Ada\n6.text,3.seed\na pot,2", "row 3 .* another header"),
        ("3.seed\n1.23457E+14", "row 2 .* a spreadsheet has rounded it"),
        ("3.steps\n1.000", "a whole number"),
        ('3.seed,3.cfg\n1,"1,500"', "no mark between thousands"),
        ("3.cfg\n#DIV/0!", "takes a number"),
        ("3.steps\n4\n0", "row 3 .* steps is at least 1"),
        ("3.sampler_name\neulr", "Did you mean 'euler'"),
        ("9.vae_name\nA.GGUF", "has no choice 'A.GGUF'"),
        ("name,3.steps\na,4\nb,6\nTotal,10", "row 4 .* seems to sum up"),
    ],
)
def test_a_bad_table_is_named_with_its_cause(table, cause, plan):
    with pytest.raises(BadInput, match=cause) as refusal:
        plan(table)
    assert "rows.csv" in str(refusal.value)


def test_the_faults_of_a_long_table_are_cut_short(plan):
    with pytest.raises(BadInput) as refusal:
        plan("3.seed\n" + "many\n" * 1000)
    assert len(refusal.value.args) == MOST_FAULTS + 1 and "not checked beyond" in refusal.value.args[-1]


def test_sweeps_multiply_each_other_and_the_rows(plan):
    jobs = plan("3.seed\n5\n6\n", "3.cfg=1,2.5", 'Prompt.text="a pan, hot", 007', settings=["3.steps=4"])
    expected = [[seed, cfg, text, 4] for seed in (5, 6) for cfg in (1, 2.5) for text in ("a pan, hot", "007")]
    assert values(jobs, "3.seed", "3.cfg", "6.text", "3.steps") == expected
    assert [job.name for job in jobs] == [f"a_{number:05}" for number in range(1, 9)]


@pytest.mark.parametrize(
    "table, sweeps, settings, cause",
    [
        (None, [], ["3.seed=1", "KSampler.seed=2"], "--set KSampler.seed=2: --set 3.seed=1 sets the same input"),
        (None, ["3.seed=1,2", "3.seed=3"], [], "--sweep 3.seed=3: --sweep 3.seed=1,2 sets the same input"),
        (None, ["3.seed=1,2"], ["3.seed=3"], "sets the same input"),
        ("3.seed\n1", ["KSampler.seed=1,2"], [], "column '3.seed' of .* sets the same input"),
        ("3.seed\n1", [], ["3.seed=2"], "sets the same input"),
        (None, ["3.seed="], [], "it has no values"),
        (None, ["3.steps=4,0"], [], "--sweep 3.steps=0: steps is at least 1"),
        (None, ['6.text="a pan,b'], [], "in quotes"),
    ],
)
def test_a_bad_sweep_or_an_input_set_twice(table, sweeps, settings, cause, plan):
    with pytest.raises(BadInput, match=cause):
        plan(table, *sweeps, settings=settings)


def test_the_rows_are_not_held_in_memory(tmp_path):
    def peak(count):
        (tmp_path / "rows.csv").write_text("3.seed,6.text\n" + "".join(f"{n},{n}{'a' * 2000}\n" for n in range(count)))
        tracemalloc.start()
        try:
            with open_table(tmp_path / "rows.csv") as rows:
                plan = Plan([write(tmp_path / "a.json", **WORKFLOW)], [], [], rows)
                with closing(Batch(plan, tmp_path, tmp_path, resume=True)) as batch:
                    batch.check(CLASSES, NO_FILES)
                    assert sum(1 for _ in iter(batch.next_job, None)) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    short, long = peak(100), peak(1100)
    assert long - short < 1000 * 2000 / 4
