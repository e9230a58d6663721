"""One engine in its own process, with its own loop of generation. It knows nothing of Collage.

    python contender.py ENGINE TASK PATH [OPTION]

It reads pickled calls, and answers each. A prompt is a list of tokens, or Whisper's features.
`generate` gives the tokens, and the seconds at which each one came. With `forced` tokens it is fed
those in place of its own choices, and gives the logits of each step.
"""

import os
import pickle
import sys
import time
from pathlib import Path

import numpy as np

THREADS, CONTEXT = 2, 1152
SPEECH = "automatic-speech-recognition"
TRANSCRIBE = [50258, 50259, 50359, 50363]  # English, without timestamps


def optimum(task, path):
    import onnxruntime
    import torch
    from optimum import onnxruntime as models

    torch.set_num_threads(1)  # Its spinning threads would take a core from the model.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.add_session_config_entry(
        "session.force_spinning_stop", str(int(task != "text-generation"))
    )
    kinds = {"text-generation": "CausalLM", SPEECH: "SpeechSeq2Seq"}
    model = getattr(models, f"ORTModelFor{kinds.get(task, 'Seq2SeqLM')}")
    # It gives a merged T5 an empty past with heads of the wrong size.
    merging = {"use_merged": False} if task == "text2text-generation" else {}
    model = model.from_pretrained(path, session_options=options, **merging)

    def generate(prompt, count, forced):
        stamps, logits = [], []

        def each_step(tokens, scores):
            stamps.append(time.perf_counter())
            if forced:
                logits.append(scores[0].numpy().copy())
                scores[0, forced[len(logits) - 1]] = 1e9
            return scores

        given, settings = torch.tensor(np.array([prompt])), {"min_new_tokens": count * (not forced)}
        if task == SPEECH:
            settings = {"language": "en", "task": "transcribe"}
        else:
            settings |= {"attention_mask": torch.ones_like(given), "pad_token_id": 0}
        tokens = model.generate(
            given, max_new_tokens=count, logits_processor=[each_step], **settings
        )
        return tokens[0, -len(stamps) :].tolist(), stamps, logits

    return generate


def genai(task, path):
    import onnxruntime_genai as og

    config = og.Config(path)
    config.overlay(
        f'{{"model":{{"decoder":{{"session_options":{{"intra_op_num_threads":{THREADS}}}}}}}}}'
    )
    model = og.Model(config)

    def generate(prompt, count, forced):
        settings, stamps, logits = og.GeneratorParams(model), [], []
        length = len(prompt) + count
        settings.set_search_options(max_length=length + 1, min_length=length)
        generator = og.Generator(model, settings)
        generator.append_tokens(np.int32(prompt))
        for token in forced or ():
            logits.append(np.array(generator.get_logits()).ravel())
            generator.append_tokens(np.int32([token]))
        for _ in range(0 if forced else count):
            generator.generate_next_token()
            stamps.append(time.perf_counter())
        return list(generator.get_sequence(0)[len(prompt) :]), stamps, logits

    return generate


def llama_cpp(task, path, flash_attention):
    import llama_cpp
    from llama_cpp._internals import LlamaBatch, LlamaContext, LlamaModel  # `Llama` needs words.

    model = LlamaModel(
        path_model=path, params=llama_cpp.llama_model_default_params(), verbose=False
    )
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx, settings.flash_attn_type = CONTEXT, int(flash_attention)
    settings.n_threads = settings.n_threads_batch = THREADS
    context = LlamaContext(model=model, params=settings, verbose=False)
    batch = LlamaBatch(n_tokens=CONTEXT, embd=0, n_seq_max=1, verbose=False)

    def generate(prompt, count, forced):
        tokens, stamps, logits, past = list(prompt), [], [], 0
        context.kv_cache_clear()
        for step in range(count):
            batch.set_batch(tokens[past:], past, False)
            context.decode(batch)
            scores, past = (
                np.ctypeslib.as_array(context.get_logits(), [model.n_vocab()]),
                len(tokens),
            )
            tokens.append(forced[step] if forced else int(scores.argmax()))
            stamps.append(time.perf_counter())
            logits += [scores.copy()] if forced else []
        return tokens[len(prompt) :], stamps, logits

    return generate


def ctranslate2(task, path, precision):
    import json

    if "avx512f" in Path("/proc/cpuinfo").read_text():  # It does not choose that by itself.
        os.environ["CT2_FORCE_CPU_ISA"] = "AVX512"
    import ctranslate2

    kinds = {"text-generation": ctranslate2.Generator, SPEECH: ctranslate2.models.Whisper}
    model = kinds.get(task, ctranslate2.Translator)(
        path, compute_type=precision, intra_threads=THREADS
    )
    words = json.loads(next(Path(path).glob("*vocabulary.json")).read_bytes())

    def transcribe(prompt, count, forced):
        """It tells of no single step, so only the whole is timed."""
        features = ctranslate2.StorageView.from_array(prompt[None])
        (result,) = model.generate(features, [TRANSCRIBE], beam_size=1)
        return result.sequences_ids[0], [time.perf_counter()], []

    def generate(prompt, count, forced):
        if forced and task == "text-generation":
            logits = np.array(model.forward_batch([[*prompt, *forced[:-1]]]))[0, -count:]
            return forced, [], list(logits)
        steps = []
        settings = {
            "beam_size": 1,
            "callback": lambda step: steps.append((step.token_id, time.perf_counter())),
        }
        text = [[words[token] for token in prompt]]
        if task == "text-generation":
            model.generate_batch(
                text, max_length=count, min_length=count, include_prompt_in_result=False, **settings
            )
        elif not forced:
            model.translate_batch(
                text, max_decoding_length=count, min_decoding_length=count, **settings
            )
        return [token for token, _ in steps], [stamp for _, stamp in steps], []

    return transcribe if task == SPEECH else generate


def peak_megabytes():
    (line,) = (x for x in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in x)
    return int(line.split()[1]) / 1024


def serve(engine, *arguments):
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Engines print.
    generate = globals()[engine](*arguments)
    while sys.stdin.buffer.peek():
        call, start = pickle.load(sys.stdin.buffer), time.perf_counter()
        tokens, stamps, logits = generate(*call)
        seconds = [stamp - start for stamp in stamps]
        pickle.dump((list(map(int, tokens)), seconds, logits, peak_megabytes()), answers)
        answers.flush()


if __name__ == "__main__":
    serve(*sys.argv[1:])
