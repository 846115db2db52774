"""Several samples, a seed and a stop string. Only the import line differs from the same script for vLLM."""

from rayform import LLM, SamplingParams


def main():
    llm = LLM(model="HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=1024)

    [output] = llm.generate("A good name for a bakery is", SamplingParams(n=3, top_k=50))
    for sample in output.outputs:
        print(f"sample {sample.index}: {sample.text!r}")

    for _ in range(2):
        [output] = llm.generate("The fog came in", SamplingParams(temperature=0.9, seed=42))
        print(f"seeded: {output.outputs[0].text!r}")

    prompt = "Q: What is ice?\nA: Frozen water.\n\nQ: What is steam?\nA:"
    [output] = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=100, stop=["\n\n"]))
    print(f"stopped: {output.outputs[0].text!r} by {output.outputs[0].stop_reason!r}")


if __name__ == "__main__":
    main()
