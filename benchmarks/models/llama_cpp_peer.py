"""llama.cpp as a peer. Its process never imports JAX."""

import numpy as np

from benchmarks.turns import CORES, Ready


def prepare(path, prompt, continuation, capacity, flash_attention):
    import llama_cpp as llama

    silence = llama.llama_log_callback(lambda *message: None)
    llama.llama_log_set(silence, None)
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
    options = llama.llama_context_default_params()
    options.n_ctx, options.n_threads, options.n_threads_batch = capacity, CORES, CORES
    options.flash_attn_type = int(flash_attention)
    context = llama.llama_init_from_model(model, options)
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def step(tokens, silence=silence):  # The default keeps the callback alive as long as the context.
        ids = (llama.llama_token * len(tokens))(*tokens)
        if llama.llama_decode(context, llama.llama_batch_get_one(ids, len(tokens))):
            raise RuntimeError("llama_decode failed")
        logits = np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (vocabulary,))
        logits.argmax()
        return logits

    def read_prompt():
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        step(prompt)

    def decode():
        llama.llama_memory_seq_rm(llama.llama_get_memory(context), 0, len(prompt), -1)
        return [step([token]) for token in continuation][-1]

    read_prompt()
    features = " ".join(llama.llama_print_system_info().decode().split())
    facts = {"version": llama.__version__, "features": features, "bytes": path.stat().st_size}
    return Ready({"prompt": read_prompt, "decode": decode}, decode().copy(), facts)
