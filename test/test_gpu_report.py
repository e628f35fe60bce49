"""The report's own machinery. `.ci/run` writes a whole one, on a CPU and with only the packages that it promises."""

from helpers import run_python

from benchmarks.gpu_report import Part, write_report


def test_a_failure_or_a_hang_keeps_its_output_and_stops_nothing_else(tmp_path):
    hang = ["timeit", "import time; print('half a' + ' table'); time.sleep(600)"]
    chosen = [Part("Crash", ["no_such_module"], 2), Part("Hang", hang, 3), Part("Last", ["this"], 30)]
    assert not write_report(tmp_path / "report.md", chosen)
    _, crashed, hung, last = (tmp_path / "report.md").read_text().split("\n## ")
    assert "No module named no_such_module" in crashed
    assert "**FAILED**" in crashed
    assert "half a table\n```\n\n**STOPPED**" in hung
    assert "Passed" in last


def test_a_row_that_fails_does_not_stop_its_table():
    code = """
        from benchmarks.gpu import tables
        quantize = tables.lowbit.quantize
        tables.lowbit.quantize = lambda values, format: quantize(values, format.replace("int8", "int7"))
        print("exit", tables.main())
    """
    output = run_python(code, "decode", "--tiny")
    assert "| int8 | **FAILED**" in output
    assert output.count("% |") == 8
    assert "exit 1" in output
