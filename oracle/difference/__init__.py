"""The difference path: carry D = (probed − base)/μ through the graph, so that nothing cancels.

This file imports nothing, since the compiler's process needs the rules alone, and callers gain by its quick start.
"""
