"""JSON, a choice and a regex. Only the two import lines differ from the same script for vLLM."""

from pydantic import BaseModel

from rayform import LLM, SamplingParams
from rayform.sampling_params import GuidedDecodingParams, StructuredOutputsParams


class Solution(BaseModel):
    reasoning: str
    result: int


def main():
    llm = LLM(model="HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=1024)

    solution = StructuredOutputsParams(json=Solution.model_json_schema())
    conversation = [
        {"role": "user", "content": "What is 2 + 3? Answer in JSON."},
        {"role": "assistant", "content": '{"reasoning": "Two and three make five.", "result": 5}'},
        {"role": "user", "content": "What is 4 + 4? Answer in JSON."},
    ]
    outputs = llm.chat(conversation, SamplingParams(temperature=0.1, max_tokens=200, structured_outputs=solution))
    print("json:", Solution.model_validate_json(outputs[0].outputs[0].text).model_dump_json())

    # The older spelling works too.
    sentiment = SamplingParams(guided_decoding=GuidedDecodingParams(choice=["Positive", "Negative"]))
    outputs = llm.generate("Review: The soup was wonderful.\nSentiment:\n", sentiment)
    print("choice:", outputs[0].outputs[0].text)

    address = StructuredOutputsParams(regex=r"\w+@\w+\.com\n")
    prompt = "Addresses, one on each line:\nsales@example.com\nhelp@example.com\n"
    outputs = llm.generate(prompt, SamplingParams(temperature=0, stop=["\n"], structured_outputs=address))
    print("regex:", repr(outputs[0].outputs[0].text), outputs[0].outputs[0].valid)


if __name__ == "__main__":
    main()
