# The public surface of rayform 0.1 (cd5f25a). Nothing here may go or change; later releases list their own additions.

exports:
  rayform: [LLM, BatchJob, CompletionOutput, ConstraintError, RequestOutput, SamplingParams, StructuredOutputsParams,
    compile_constraint]
  rayform.sampling_params: [GuidedDecodingParams, RequestOutputKind, SamplingParams, StructuredOutputsParams]

signatures:
  LLM: (model, **engine_arguments)
  LLM.generate: (prompts, sampling_params=None, *, use_tqdm=True, lora_request=None, priority=None,
    tokenization_kwargs=None, mm_processor_kwargs=None)
  LLM.chat: (messages, sampling_params=None, use_tqdm=True, lora_request=None, priority=None, chat_template=None,
    chat_template_content_format="auto", add_generation_prompt=True, continue_final_message=False, tools=None,
    chat_template_kwargs=None, tokenization_kwargs=None, mm_processor_kwargs=None)
  LLM.stream: (prompts, sampling_params=None)
  LLM.map_dataset: (dataset, **task)
  LLM.get_default_sampling_params: ()
  LLM.get_tokenizer: ()
  LLM.stats: ()
  LLM.shutdown: ()
  LLM.__enter__: ()
  BatchJob: (*, model, input, output, engine=None, shard_rows=2000, limit=None, overwrite=False, **task)
  BatchJob.run: (*, use_tqdm=True)
  BatchJob.submit: (address)
  SubmittedJob.status: ()
  SubmittedJob.logs: ()
  SubmittedJob.stop: ()
  SubmittedJob.wait: (timeout=None)
  compile_constraint: (params, tokenizer)
  Constraint.accepts: (text)
  Constraint.validates: (text)
  Constraint.error: (text)
  Constraint.parse: (text)
  SamplingParams: (n=1, presence_penalty=0.0, frequency_penalty=0.0, repetition_penalty=1.0, temperature=1.0,
    top_p=1.0, top_k=0, min_p=0.0, seed=None, stop=[], stop_token_ids=[], ignore_eos=False, max_tokens=16,
    min_tokens=0, logprobs=None, prompt_logprobs=None, detokenize=True, skip_special_tokens=True,
    spaces_between_special_tokens=True, logits_processors=None, include_stop_str_in_output=False,
    truncate_prompt_tokens=None, output_kind=RequestOutputKind.CUMULATIVE, structured_outputs=None, logit_bias=None,
    allowed_token_ids=None, bad_words=[], thinking_token_budget=None, guided_decoding=None)
  SamplingParams.clone: ()
  SamplingParams.from_optional: (**fields)
  StructuredOutputsParams: (json=None, regex=None, choice=None, grammar=None, json_object=None,
    disable_any_whitespace=None, disable_additional_properties=None, whitespace_pattern=None, structural_tag=None,
    finish_within_max_tokens=False, score_choices=False)
  GuidedDecodingParams: (json=None, regex=None, choice=None, grammar=None, json_object=None,
    disable_any_whitespace=None, disable_additional_properties=None, whitespace_pattern=None, structural_tag=None,
    finish_within_max_tokens=False, score_choices=False, backend=None, disable_fallback=False)
  GuidedDecodingParams.from_optional: (**fields)
  RequestOutput: (request_id, prompt, prompt_token_ids, outputs, finished, prompt_logprobs=None, num_cached_tokens=0,
    metrics=None)
  CompletionOutput: (index, text, token_ids, cumulative_logprob=None, logprobs=None, finish_reason=None,
    stop_reason=None, valid=False, error=None, parsed=None, reasoning=None, probabilities=None)
  CompletionOutput.finished: ()

# Besides those that a constructor above takes.
fields:
  RequestOutputKind: [CUMULATIVE, DELTA, FINAL_ONLY]
  Logprob: [logprob, rank, decoded_token]
  Summary: [rows, resumed_rows, samples, valid, cut_off, invalid, failed, input_tokens, generated_tokens, causes,
    seconds]
  Stats: [prompt_tokens, cached_prompt_tokens, generated_tokens, forced_tokens, grammars_compiled, masks_shipped,
    retried_requests, replicas]
  ReplicaStats: [pid, node_id, requests]
  SubmittedJob: [id]
  Constraint: [unenforced]

# With their defaults. They are the keys under `engine` in a job file too.
engine arguments:
  replicas: 1
  cpus_per_replica: null
  device: auto
  tensor_parallel_size: 1
  tokenizer: null
  revision: null
  trust_remote_code: false
  dtype: auto
  load_format: auto
  max_model_len: null
  max_num_seqs: 256
  max_num_batched_tokens: null
  gpu_memory_utilization: 0.9
  kv_cache_memory_bytes: null
  enable_prefix_caching: true
  enable_chunked_prefill: true
  enforce_eager: false
  seed: 0
  enable_reasoning: null
  reasoning_parser: null
  generation_config: auto

# What `**task` took.
task arguments: [prompt, system, messages_column, sampling_params, params_column, show_schema, chat_template_kwargs,
  output_prefix]

# Between them, these have every key. Those under `sampling_params` are the arguments of SamplingParams.
job files:
  - {model: m, input: in, output: out, prompt: "{text}", system: Be brief., params_column: own, show_schema: true,
    chat_template_kwargs: {enable_thinking: false}, output_prefix: a_, shard_rows: 5, limit: 9, overwrite: true,
    engine: {replicas: [0, 2]}, sampling_params: {structured_outputs: {choice: [a, b]}}}
  - {model: m, input: in, output: out, messages_column: chat, sampling_params: {guided_decoding: {regex: a+}}}

# A switch has a --no- form, and a bare flag has none.
flags:
  - commands: [run, check, submit]
    text: [--model, --input, --output, --prompt, --system, --messages-column, --params-column,
      --output-prefix, --json-schema, --regex, --grammar, --whitespace-pattern, --replicas, --device, --tokenizer,
      --revision, --dtype, --load-format, --reasoning-parser, --generation-config]
    json: [--chat-template-kwargs]
    repeated: [--choice, --stop]
    integer: [--shard-rows, --limit, --n, --top-k, --seed, --max-tokens, --min-tokens, --logprobs, --prompt-logprobs,
      --truncate-prompt-tokens, --thinking-token-budget, --cpus-per-replica, --tensor-parallel-size, --max-model-len,
      --max-num-seqs, --max-num-batched-tokens, --kv-cache-memory-bytes]
    number: [--presence-penalty, --frequency-penalty, --repetition-penalty, --temperature, --top-p, --min-p,
      --gpu-memory-utilization]
    switch: [--overwrite, --show-schema, --json-object, --disable-any-whitespace, --disable-additional-properties,
      --finish-within-max-tokens, --score-choices, --ignore-eos, --skip-special-tokens, --spaces-between-special-tokens,
      --include-stop-str-in-output, --trust-remote-code, --enable-prefix-caching, --enable-chunked-prefill,
      --enforce-eager, --enable-reasoning]
    bare: [--verbose]
  - commands: [submit]
    text: [--address]
    bare: [--no-wait]

# The folder `out` beside this file has a typed `parsed`.
output columns:
  - job:
      sampling_params: {logprobs: 1, prompt_logprobs: 1, structured_outputs: {choice: [a, b], score_choices: true}}
    columns:
      row_index: int64
      sample_index: int32
      generated_text: string
      reasoning: string
      parsed: string
      valid: bool
      error: string
      finish_reason: string
      num_input_tokens: int32
      num_generated_tokens: int32
      probabilities: map<string, double ('probabilities')>
      logprobs: &logprobs "list<element: struct<token_id: int32, token: string, logprob: double, rank: int32,
        top: list<element: struct<token_id: int32, token: string, logprob: double, rank: int32>>>>"
      prompt_logprobs: *logprobs
