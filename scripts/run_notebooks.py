"""Run notebooks on this Python's kernel: `python scripts/run_notebooks.py [--store] NOTEBOOK ...`."""

import re
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

START_UP = re.compile(r"\[W\d+ .* NPUCachingAllocator.cpp.* 32 padding size.*\n")  # torch_npu's, in every process


def main(arguments):
    for path in (Path(argument) for argument in arguments if argument != "--store"):
        notebook = nbformat.read(path, 4)
        client = NotebookClient(notebook, timeout=900, record_timing=False, coalesce_streams=True)
        client.execute(cwd=str(path.parent))
        if "--store" in arguments:  # without the folders of whoever ran it
            for cell in notebook.cells:
                if "outputs" in cell:
                    cell.outputs = [each for each in cell.outputs if not START_UP.fullmatch(each.get("text", ""))]
            text = re.sub(r"[\w/.-]*/ipykernel_\d+/\d+\.py", "cell", nbformat.writes(notebook))
            text = re.sub(r"/[\w/.-]*/(site-packages|torch_npu-[\w.-]+)/", "", text)
            path.write_text(text.replace(f"{path.resolve().parent.parent}/", "") + "\n", encoding="utf-8")
        print(f"{path} ran")


if __name__ == "__main__":
    main(sys.argv[1:])
