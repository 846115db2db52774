model: HuggingFaceTB/SmolLM2-135M-Instruct
input: ../venues/reviews.jsonl
system: Say what kind of place the text is about.
prompt: "Text: {text}"
examples:
  - {text: Two pints of bitter and a game of darts at the Red Heron., answer: pub}
  - {text: We had a flat white and a scone at Bean There., answer: cafe}
  - {text: Book a table at Olmo for its five-course dinner., answer: restaurant}
calibrate: true
sampling_params:
  temperature: 0
  structured_outputs:
    score_choices: true
    choice:
      cafe: coffee, cakes and breakfasts
      pub: mainly for drinking
      restaurant: full meals, served at the table
