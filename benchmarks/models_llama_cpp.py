"""llama.cpp as a peer of `benchmarks.models`, in a process and an environment of its own.

Run as `python models_llama_cpp.py MODEL.gguf THREADS`. For each line `[prompt, continuation]` on standard
input, it prints the seconds that each took, and the last logits.
"""

import json
import sys
import time

import llama_cpp as llama
import numpy as np


def main(path: str, threads: int) -> None:
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    options = llama.llama_context_default_params()
    options.n_ctx, options.n_threads, options.n_threads_batch = 256, threads, threads
    context = llama.llama_init_from_model(model, options)
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def step(tokens: list[int]) -> np.ndarray:
        ids = (llama.llama_token * len(tokens))(*tokens)
        if llama.llama_decode(context, llama.llama_batch_get_one(ids, len(tokens))):
            raise RuntimeError("llama_decode failed")
        logits = np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (vocabulary,))
        logits.argmax()
        return logits

    features = " ".join(llama.llama_print_system_info().decode().split())
    print(json.dumps({"llama-cpp-python": llama.__version__, "features": features}), flush=True)
    for line in sys.stdin:
        prompt, continuation = json.loads(line)
        llama.llama_memory_clear(llama.llama_get_memory(context), True)
        start = time.perf_counter()
        logits = step(prompt)
        middle = time.perf_counter()
        for token in continuation:
            logits = step([token])
        print(json.dumps([middle - start, time.perf_counter() - middle, logits.tolist()]), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
