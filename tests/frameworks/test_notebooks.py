"""Cells in a real Jupyter kernel."""

import textwrap

import psutil
import pytest
from cluster import PATIENCE_S, wait_until, wait_until_gone

pytest.importorskip("ipykernel")
jupyter = pytest.importorskip("jupyter_client")

LOAD = """
    import feedline as fl

    class Squares:
        def __len__(self):
            return 6
        def __getitem__(self, index):
            return index * index

    offset = {offset}
    loader = fl.load(fl.indexed(Squares()).map(lambda row: row + offset).batch(3), workers=1)
    print([batch.tolist() for batch in loader])
"""


class Notebook:
    def __init__(self, folder):
        self.manager = jupyter.KernelManager(transport="ipc", ip=str(folder / "k"))
        self.manager.start_kernel(cwd=folder)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(PATIENCE_S)

    def run(self, cell, on_print=None):
        """What the cell prints, and then its error's name and message."""
        shown = []

        def show(message):
            if message["content"].get("name") == "stdout":
                shown.append(message["content"]["text"])
                if on_print:
                    on_print()

        reply = self.client.execute_interactive(textwrap.dedent(cell), output_hook=show, timeout=PATIENCE_S)["content"]
        return "".join(shown).strip() + (f"{reply['ename']}: {reply['evalue']}" if "ename" in reply else "")

    def children(self):
        return psutil.Process(self.manager.provisioner.pid).children(recursive=True)


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    opened = Notebook(tmp_path)
    yield opened
    opened.client.stop_channels()
    opened.manager.shutdown_kernel(now=True)


def test_running_a_cell_again_uses_its_new_code_and_ends_the_old_workers(notebook):
    assert notebook.run(LOAD.format(offset=0)) == "[[0, 1, 4], [9, 16, 25]]"
    first = notebook.children()
    assert notebook.run(LOAD.format(offset=100)) == "[[100, 101, 104], [109, 116, 125]]"
    wait_until_gone(first)
    assert notebook.run("print([len(batch) async for batch in loader], loader.epoch)") == "[3, 3] 2"
    second = notebook.children()
    assert len(first) == len(second) == 3
    notebook.manager.restart_kernel(now=True)
    wait_until_gone(second)


def test_an_interrupt_keeps_the_workers_and_loses_no_row(notebook, tmp_path):
    notebook.run("""
        import os, time, feedline as fl

        def slow(row):
            while row >= 3 and not os.path.exists("go"):
                time.sleep(0.01)
            return row

        loader, rows = fl.load(fl.indexed(range(8)).map(slow), workers=1), []
    """)
    workers = wait_until(lambda: len(found := notebook.children()) == 3 and found)
    cell = "for row in loader: rows.append(row)"
    notebook.run("import logging, sys; logging.getLogger('feedline').addHandler(logging.StreamHandler(sys.stdout))")
    assert "KeyboardInterrupt" in notebook.run(cell, on_print=notebook.manager.interrupt_kernel)  # At its notice.
    (tmp_path / "go").touch()
    notebook.run(cell)
    assert notebook.run("print(rows)") == str(list(range(8)))
    assert notebook.children() == workers


def test_an_error_shows_the_cells_own_line(notebook):
    notebook.run("def fragile(row):\n    return 1 // (row - 2)")
    shown = notebook.run("import feedline as fl; list(fl.load(fl.indexed(range(4)).map(fragile), workers=1))")
    assert "RemoteError" in shown and "ZeroDivisionError" in shown and "1 // (row - 2)" in shown
