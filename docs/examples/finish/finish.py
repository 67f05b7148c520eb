"""One process is killed in mid-sentence, and another finishes its answer."""

import os
import subprocess
import sys
import tempfile

import spectre
import spectre.sync

MODEL = os.environ.get("FINISH_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
QUESTION = "Why is the sky blue?"
# A local model costs nothing. These prices, for a million tokens, are here to give it a bill.
PRICES = spectre.Prices(input="2", output="10")


def open_runtime(store):
    model = spectre.Model(MODEL, prefill=True, prices=PRICES)
    return spectre.sync.open_runtime(
        providers=[spectre.Provider("local", models=[model])],
        store=store,
        retry=spectre.Retry(interrupted=True),
        limits=spectre.Limits(lease=3),  # A process that is silent for this long counts as dead.
    )


def begin(store):
    with open_runtime(store) as runtime:
        run = runtime.instance("reader").start(
            QUESTION, model=f"local/{MODEL}", temperature=0, max_output_tokens=200
        )
        print(run.id, flush=True)
        run.result()


def finish(store, first):
    run_id = first.stdout.readline().strip()
    with open_runtime(store) as runtime:
        run, shown = runtime.instance("reader").run(run_id), ""
        for event in run.follow():
            if event.kind == "delta":
                print(event.text, end="", flush=True)
                if len(shown := shown + event.text) > 40:
                    first.kill()
            elif event.kind == "superseded":
                # A page would clear its text here, since the whole answer follows.
                print("\n\n[The first process was killed. This one takes over.]\n")
        result = run.result()
    print("\n")
    for attempt in result.attempts:
        used = attempt.usage
        print(
            f"Attempt {attempt.number}, {attempt.error or 'completed'}: {used.input_tokens} tokens "
            f"in, {used.output_tokens} out, ${used.cost:.6f} ({used.quality})"
        )
    print(f"Total: ${result.usage.cost:.6f}")


def main():
    with tempfile.TemporaryDirectory() as folder:
        store = os.path.join(folder, "runs.db")
        command = [sys.executable, __file__, store]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as first:
            finish(store, first)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        begin(sys.argv[1])
    else:
        main()
