"""`fxfix run`: an unedited program, with fxfix in eager and in every `torch.compile`.

`launch` becomes the program. `startup/sitecustomize.py` then runs in it and in each Python that it starts, and calls
`session` once torch_npu is there. Each process writes a `journal`, and `summary` merges them at the end.
"""
