"""Generated programs, held against eager under both tracers, every pass and every lowering target.

`forms` is the vocabulary, and `generating` makes a `Program` of it from a seed. `observing` runs a module
through the program's calls, `stages` lists the modules that are made of a program, and `judging` compares
them with eager. `shrinking` cuts a program with a fault down, and `planted` has faults to find.
"""
