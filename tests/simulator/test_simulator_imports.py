import graphlib

import grimp


def test_the_simulator_has_no_import_circle_even_for_type_checking():
    graph = grimp.build_graph("treadle", cache_dir=None)
    modules = {"treadle.simulator", *graph.find_descendants("treadle.simulator")}
    imports = {module: graph.find_modules_directly_imported_by(module) & modules for module in modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("treadle.simulator.races") < order.index("treadle.simulator.warp")
