"""What the terminal and the page both say."""

from __future__ import annotations

from treadle.compare.report import Case, Kernel, Report


def duration(microseconds: float | None) -> str:
    if microseconds is None:
        return ""
    if microseconds < 1000:
        return f"{microseconds:.1f} µs"
    return f"{microseconds / 1000:.2f} ms" if microseconds < 1e6 else f"{microseconds / 1e6:.2f} s"


def ratio(speedup: float | None) -> str:
    return f"{speedup:.2f}x" if speedup else ""


def share(part: float | None) -> str:
    return "" if part is None else f"{part:.1%}"


def outputs(subject: Kernel | Case) -> str:
    return f"close ({subject.error:.0e})" if subject.outputs == "close" and subject.error else subject.outputs


def kernels(count: int) -> str:
    return "1 kernel" if count == 1 else f"{count} kernels"


def setting(report: Report) -> str:
    against = f"Triton {report.triton}" if report.devices else f"the interpreter of Triton {report.triton}"
    return f"treadle {report.treadle} against {against}, on {', '.join(report.devices) or 'the CPU'}"


def on_outputs(report: Report) -> str:
    counts = {
        "differing": report.count("differs"),
        "equal": report.count("identical", "close"),
        "partly compared": report.count("partly compared"),
        "not compared": report.count("not compared"),
    }
    if not report.kernels:
        return "No kernel was launched."
    parts = ", ".join(f"{count} {word}" for word, count in counts.items() if count)
    return f"Outputs of {kernels(len(report.kernels))}: {parts}."


def on_times(report: Report) -> str:
    if report.speedup is None:
        return "No launch could be timed." if report.devices else "Times are not compared on the CPU."
    ours = sum(kernel.treadle_us or 0 for kernel in report.kernels)
    theirs = sum(kernel.triton_us or 0 for kernel in report.kernels)
    sentence = f"In all, treadle is {ratio(report.speedup)} as fast: {duration(ours)} against {duration(theirs)}."
    if slower := sum(kernel.slower for kernel in report.kernels):
        sentence += f" It is slower on {kernels(slower)}."
    if report.untimed_launches:
        sentence += f" Launches that were not timed: {report.untimed_launches:,}."
    return sentence


def summary(report: Report) -> list[str]:
    sentences = [on_outputs(report), on_times(report)] if report.kernels else [on_outputs(report)]
    if report.program_status:
        sentences.append(f"The program ended with status {report.program_status}, so kernels may be missing.")
    return sentences
