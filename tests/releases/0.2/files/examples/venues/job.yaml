# rayform run examples/venues/job.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
input: reviews.jsonl
output: ../../out/demo
system: |-
  Extract the venue's details from the text as JSON.

  Text: Blue Heron is a cafe in Leeds with Greek food.
  JSON: {"name": "Blue Heron", "kind": "cafe", "cuisine": "Greek", "city": "Leeds"}

  Text: In Denver we had Thai curry at a restaurant called Lotus Garden.
  JSON: {"name": "Lotus Garden", "kind": "restaurant", "cuisine": "Thai", "city": "Denver"}

  Text: The Red Fox, a pub in Cork, has good Irish stew.
  JSON: {"name": "The Red Fox", "kind": "pub", "cuisine": "Irish", "city": "Cork"}
prompt: "Text: {text}"
sampling_params:
  temperature: 0
  max_tokens: 96
  structured_outputs:
    json: venue.json
