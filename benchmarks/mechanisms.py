"""What each mechanism is worth: mechanisms.py YARDSTICK.json OUT.json [NAME_PART ...]

Takes each case's best configuration from a result of yardstick/measure.py, switches the mechanisms off one at a time
and all at once, times that, and checks that no bit of the result changes.
"""

import json
import sys
from functools import partial
from pathlib import Path

import treadle

treadle.install()
sys.path.insert(0, str(Path(__file__).parent / "yardstick"))

import torch  # noqa: E402
from cases import CASES  # noqa: E402
from measure import checked_first_call, microseconds  # noqa: E402

from treadle.abi.options import MECHANISMS  # noqa: E402

SETTINGS = {"nothing": (), **{name: (name,) for name in MECHANISMS}, "all": MECHANISMS}


def measure(case, config):
    times, texts, first = {}, set(), None
    for name, without in SETTINGS.items():
        checked_first_call(case, {**config, "without": without})
        first = first or [output.clone() for output in case.outputs]
        if not all(map(torch.equal, first, case.outputs)):
            raise AssertionError(f"the result changes without {name}")
        launch = partial(case.launch, **config, without=without)
        text = launch().asm["ptx"]
        if text not in texts or name == "all":  # a mechanism that did not apply is left out
            times[name] = microseconds(launch)
        texts.add(text)
    return times


def main(yardstick, destination, *name_parts):
    results = {}
    for name, best in json.loads(Path(yardstick).read_text())["cases"].items():
        if not name_parts or any(part in name for part in name_parts):
            times = results[name] = measure(CASES[name](), best["config"])
            print(name, *(f"{off}: {us:.1f}" for off, us in times.items()), sep="  ", flush=True)
    Path(destination).write_text(json.dumps({"device": torch.cuda.get_device_name(), "us_without": results}, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
