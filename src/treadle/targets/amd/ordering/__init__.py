"""Puts the instructions of a loop in an order that keeps the matrix core busy, and makes LLVM keep that order.

graph                   the dependences of a block's ops, and the class of instruction that each becomes
problems                a recipe (`recipes`, `interleaving`) or the author's directives, as a list of `groups`
solver                  which instruction joins which group, as far as the dependences allow
blocks                  runs those steps on each block, and pins the result with scheduling barriers
readback                compares the final assembly with what was asked for
"""
