"""Compares the races with the targets, and turns them into the tables of docs/figures.md."""

import json

from benchmarks.layers.report import ROOT, markdown_table
from benchmarks.models.generation import DECODED, LONG, SHORT

RESULTS = ROOT / "benchmarks/results/models.json"

_TITLES = {
    "resnet50": "ResNet-50",
    "odd_resnet": "A ResNet of odd widths",
    "mobilenet_v2": "MobileNetV2",
    "bert_base": "BERT-base",
    "whisper_tiny": "Whisper-tiny's encoder",
}
_FLOAT_PEERS = {"xla": "XLA", "ort": "ORT", "openvino": "OpenVINO", "mnn": "MNN"}
_INT8_PEERS = {"ort-int8": "ORT", "openvino-int8": "OpenVINO", "mnn-int8": "MNN"}
_SPARSE = {"sparse": "float32", "sparse-int8": "int8", "sparse-int8-no-data": "int8, without calibration"}
_GENERATORS = {
    "4bit-scanned": "4 bits, scanned",
    "4bit-unrolled": "4 bits, unrolled",
    "4bit-int8-scanned": "4 bits with int8 inputs, scanned",
    "4bit-scanned-no-ynnpack": "4 bits, scanned, no YNNPACK",
    "llama.cpp": "llama.cpp, Q4_0",
    "xla": "float32 XLA",
}
_PROMPTS = {"smollm2": SHORT, "smollm2_long": LONG}


def network_key(network, batch):
    return f"{network}, batch {batch}"


def _settings(race, *engines):
    return [row for name, row in race.items() if name.partition(":")[0] in engines]


def _ms(race, *engines, phase="call"):
    """The fastest of these engines, each in its fastest setting, or None if the race has none of them."""
    return min((row["ms"][phase] for row in _settings(race, *engines)), default=None)


def _lead(race, ours, *peers, phase="call"):
    """Our speed over the fastest peer's, or None if the race lacks either."""
    our_ms, their_ms = _ms(race, ours, phase=phase), _ms(race, *peers, phase=phase)
    return our_ms and their_ms and their_ms / our_ms


def _network_races(races):
    for network, title in _TITLES.items():
        batches = sorted(int(key.split()[-1]) for key in races if key.startswith(network))
        yield from ((title, batch, races[network_key(network, batch)]) for batch in batches)


def _network_targets(title, batch, race):
    is_encoder = title in (_TITLES["bert_base"], _TITLES["whisper_tiny"])
    lead = _lead(race, "dense", *_FLOAT_PEERS)
    yield "dense over the fastest float peer", lead, 1 if title == _TITLES["mobilenet_v2"] else 1.1
    lead = _lead(race, "int8", "ort-int8", "openvino-int8")
    yield "int8 over the faster of ORT's and OpenVINO's", lead, 1.15 if is_encoder else 1.1
    yield "int8 over our dense", _lead(race, "int8", "dense"), 1
    if "sparse" in race and "sparse-int8" in race:
        yield "90% sparse int8 over float sparse", _lead(race, "sparse-int8", "sparse"), 1.5
        yield "float sparse bytes over int8's", race["sparse"]["bytes"] / race["sparse-int8"]["bytes"], 2
    if title == _TITLES["resnet50"] and batch == 1:
        yield "dense over XLA", _lead(race, "dense", "xla"), 1.2
        yield "90% sparse over XLA", _lead(race, "sparse", "xla"), 2.5


def network_targets(races):
    """The networks' targets for which both sides have run."""
    for title, batch, race in _network_races(races):
        for name, measured, least in _network_targets(title, batch, race):
            if measured:
                yield f"{title}, batch {batch}: {name}", measured, least


def _targets(races):
    """The name, the measurement, and the least that it should be."""
    yield from network_targets(races)
    for key in _PROMPTS.keys() & races.keys():
        for ours in ("4bit-scanned", "4bit-unrolled"):
            lead = _lead(races[key], ours, "llama.cpp", phase="decode")
            yield f"SmolLM2: decoding after {_PROMPTS[key]} tokens over llama.cpp, {ours}", lead, 1.2
    if race := races.get("smollm2"):
        yield "SmolLM2: decoding over float32 XLA", _lead(race, "4bit-scanned", "xla", phase="decode"), 3
        yield "SmolLM2: prompt over float32 XLA", _lead(race, "4bit-scanned", "xla", phase="prompt"), 1
        lead = _lead(race, "4bit-int8-scanned", "llama.cpp", phase="decode")
        yield "SmolLM2: decoding with int8 over llama.cpp", lead, 0.8
        yield "SmolLM2: 95 MB over its weights", 95e6 / race["4bit-scanned"]["bytes"], 1
    if race := races.get("smollm2_long"):
        lead = _lead(race, "4bit-int8-scanned", "llama.cpp", phase="prompt")
        yield f"SmolLM2: prompt of {LONG} tokens with int8 over llama.cpp", lead, 1.5
    if race := races.get("lora"):
        yield "LoRA: speed over float", _lead(race, "4bit", "xla", phase="step"), 1
        yield "LoRA: float's peak memory over ours", _peak(race, "xla") / _peak(race, "4bit"), 2


def _peak(race, engine):
    return min(row["peak_bytes"] for row in _settings(race, engine))


def save(machine, races):
    targets = [
        {"name": name, "measured": round(measured, 2), "at_least": least, "met": measured >= least}
        for name, measured, least in sorted(_targets(races))
    ]
    results = {"machine": machine, "targets": targets, "races": races}
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    return results


def _cell(number):
    return "" if number is None else f"{number:,.1f}" if number < 100 else f"{number:,.0f}"


def _network_table(races, ours, peers):
    rows = [
        [
            title,
            str(batch),
            *(_cell(_ms(race, engine)) for engine in (ours, *peers)),
            f"**{_lead(race, ours, *peers):.2f}**",
        ]
        for title, batch, race in _network_races(races)
        if ours in race
    ]
    first = "float32, ms" if ours == "dense" else "int8, ms"
    return markdown_table([first, "batch", "mnnjax", *peers.values(), "our speed over the fastest"], rows)


def _sparse_table(races):
    rows = [
        [values, str(batch), _cell(_ms(race, ours)), f"**{_lead(race, ours, 'xla'):.2f}**"]
        + [_cell(race[engine]["bytes"] / 1e6) for engine in (ours, "xla")]
        for ours, values in _SPARSE.items()
        for _, batch, race in _network_races(races)
        if ours in race
    ]
    return markdown_table(
        ["90% sparse ResNet-50", "batch", "ms", "our speed over XLA", "MB", "MB, unpruned"], rows
    )


def _generation_table(races):
    columns = {}  # by title: the race, its phase, and the tokens in that
    for key, length in _PROMPTS.items():
        if key in races:
            columns[f"prompt of {length:,}"] = races[key], "prompt", length
            columns[f"decoding after {length:,}"] = races[key], "decode", DECODED[length]

    def row(engine):
        runs = [run for race, _, _ in columns.values() for run in _settings(race, engine)]
        times = [(_ms(race, engine, phase=phase), tokens) for race, phase, tokens in columns.values()]
        rates = [_cell(ms and 1e3 * tokens / ms) for ms, tokens in times]
        return runs and [*rates, _cell(runs[0]["bytes"] / 1e6), f"{max(run['error'] for run in runs):.0e}"]

    rows = [[title, *cells] for engine, title in _GENERATORS.items() if (cells := row(engine))]
    return markdown_table(["SmolLM2-135M, tokens/s", *columns, "MB", "error"], rows)


def _lora_table(races):
    rows = [
        [title, _cell(_ms(races["lora"], engine, phase="step")), _cell(_peak(races["lora"], engine) / 1e6)]
        for engine, title in (("4bit", "4 bits"), ("xla", "float32, in XLA"))
        if "lora" in races
    ]
    return markdown_table(["LoRA step, over weights in", "ms", "peak memory, MB"], rows)


def _versions(results):
    rows = {name: row for race in results["races"].values() for name, row in race.items()}
    titles = _FLOAT_PEERS | {"xla": "jax", "ort": "ONNX Runtime (ORT)", "llama.cpp": "llama-cpp-python"}
    versions = [f"{title} {rows[name]['version']}" for name, title in titles.items() if name in rows]
    machine = results["machine"]
    return f"On {machine['cores']} cores of {machine['device']}, with {', '.join(versions)}."


def tables(results):
    races = results["races"]
    sections = [
        _versions(results),
        _network_table(races, "dense", _FLOAT_PEERS),
        _network_table(races, "int8", _INT8_PEERS),
        _sparse_table(races),
        _generation_table(races),
        _lora_table(races),
    ]
    return "\n\n".join(sections)


def headline_speeds(results):
    """Our speed over plain JAX's and over the fastest peer's, for the README's rows."""
    decoder, resnet = results["races"]["smollm2"], results["races"][network_key("resnet50", 1)]
    return {
        "4 bits": [_lead(decoder, "4bit-scanned", peer, phase="decode") for peer in ("xla", "llama.cpp")],
        "float32": [_lead(resnet, "dense", "xla"), _lead(resnet, "dense", *_FLOAT_PEERS)],
        "int8": [_lead(resnet, "int8", "xla"), _lead(resnet, "int8", *_INT8_PEERS)],
        "sparse": [_lead(resnet, "sparse", "xla"), None],
    }


def targets_table(results):
    rows = [
        [each["name"], f"{each['measured']:.2f}", str(each["at_least"]), "" if each["met"] else "not met"]
        for each in results["targets"]
    ]
    return markdown_table(["target", "measured", "at least", ""], rows)
