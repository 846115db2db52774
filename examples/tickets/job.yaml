model: HuggingFaceTB/SmolLM2-135M-Instruct
input: tickets.jsonl
steps:
  topic:
    prompt: "{text}\nIs this about billing or delivery?"
    sampling_params: {structured_outputs: {choice: [billing, delivery], score_choices: true}}
  second_opinion:
    replaces: topic
    where: topic IS NULL OR topic_info.confidence < 0.8
    model: HuggingFaceTB/SmolLM2-360M-Instruct
  refund:
    where: topic = 'billing'
    prompt: "{text}\nThis is about {topic}. Give the amount to refund as JSON."
    sampling_params: {max_tokens: 32, structured_outputs: {json: refund.json}}
