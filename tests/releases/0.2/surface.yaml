# What rayform 0.2 (981070d) added to the surface of 0.1. Nothing here may go or change.

exports:
  rayform: [EngineArgs, Quote, TextPrompt, TokensPrompt]
  rayform.inputs: [PromptType, TextPrompt, TokensPrompt]
  rayform.outputs: [CompletionOutput, Logprob, RequestOutput]
  rayform.lora.request: [LoRARequest]

signatures:
  LLM.from_engine_args: (engine_args)
  LLM.stream: (prompts, sampling_params=None, *, mm_processor_kwargs=None, lora_request=None)
  LLM.map_table: (table, *, use_tqdm=True, **task)
  BatchJob: (*, model, input, output, sample_rows=None, append=False, retry=False, min_valid=None, lora=None)
  BatchJob.run: (*, use_tqdm=True, llm=None)
  EngineArgs: (model, **engine_arguments)
  EngineArgs.add_cli_args: (parser)
  EngineArgs.from_cli_args: (args)
  LoRARequest: (lora_name, lora_int_id, lora_path="", base_model_name=None, load_inplace=False)
  Constraint.with_source: (source)
  SamplingParams: (*, max_completion_tokens=None)
  StructuredOutputsParams: (*, source=None)
  GuidedDecodingParams: (*, source=None)
  CompletionOutput: (index, text, token_ids, *, spans=None)

fields:
  Span: [path, start, end]
  Summary: [retried, mended, input_rows, estimated_seconds, fallbacks]
  Stats: [fallbacks]
  LoRARequest: [adapter_id, name, path]

engine arguments:
  tokenizer_revision: null
  secrets: []
  limit_mm_per_prompt: null
  mm_processor_kwargs: null
  allowed_local_media_path: null
  allowed_media_domains: []
  quantization: null
  enable_lora: false
  max_loras: 1
  max_lora_rank: 16

# vLLM's, which are accepted at these values and have no effect.
ignored engine arguments: {async_scheduling: true, block_size: 16, compilation_config: 3,
  disable_async_output_proc: true, disable_cascade_attn: true, disable_custom_all_reduce: true,
  disable_log_requests: true, disable_log_stats: true, disable_mm_preprocessor_cache: true, enable_log_requests: true,
  fully_sharded_loras: true, guided_decoding_backend: auto, max_cpu_loras: 2, max_logprobs: 20,
  max_parallel_loading_workers: 1, max_seq_len_to_capture: 8192, mm_encoder_tp_mode: data, mm_processor_cache_gb: 4,
  mm_processor_cache_type: lru, num_scheduler_steps: 1, served_model_name: m, skip_mm_profiling: true, swap_space: 4,
  use_tqdm_on_load: false, config_format: hf, cpu_offload_gb: 0, data_parallel_size: 1,
  distributed_executor_backend: mp, download_dir: null, enable_expert_parallel: true, hf_overrides: {},
  kv_cache_dtype: auto, logprobs_mode: raw_logprobs, lora_dtype: auto, model_impl: vllm, pipeline_parallel_size: 1,
  runner: generate, skip_tokenizer_init: false, speculative_config: null, task: generate, tokenizer_mode: auto}

# What `**task` took, besides the names of 0.1.
task arguments: [image_columns, examples, calibrate, source_column, chunk_tokens, chunk_overlap, merge_chunks, lora]

job files:
  - {model: m, input: in, output: out, prompt: "{text}", append: true, retry: true, min_valid: 0.5, lora: adapter,
    input_encoding: cp1252, csv_delimiter: tab, csv_skip_lines: 1, csv_header: false, csv_quotes: false,
    source_column: text, chunk_tokens: 100, chunk_overlap: 10, merge_chunks: false}
  - {model: m, input: in, output: out, prompt: "{text}", sample_rows: 9, calibrate: true, chunk_tokens: auto,
    examples: [{text: Hello., answer: a}],
    sampling_params: {max_completion_tokens: 9, structured_outputs: {choice: {a: first, b: null}, score_choices: true}}}
  - {model: m, input: in, output: out, prompt: Describe it., image_columns: [scan],
    engine: {secrets: [HF_TOKEN], limit_mm_per_prompt: {image: 1}, mm_processor_kwargs: {do_image_splitting: false},
      allowed_local_media_path: scans, allowed_media_domains: [example.com], quantization: int8}}

flags:
  - commands: [run, check, submit]
    text: [--lora, --input-encoding, --csv-delimiter, --source-column, --examples, --chunk-tokens]
    repeated: [--image-column]
    integer: [--sample-rows, --csv-skip-lines, --chunk-tokens, --chunk-overlap, --max-completion-tokens]
    number: [--min-valid]
    switch: [--append, --retry, --csv-header, --csv-quotes, --merge-chunks, --calibrate]
  - commands: [run, check, submit, run-batch]
    text: [--tokenizer-revision, --allowed-local-media-path, --quantization]
    json: [--limit-mm-per-prompt, --mm-processor-kwargs]
    repeated: [--secrets, --allowed-media-domains]
    integer: [--max-loras, --max-lora-rank]
    switch: [--enable-lora]
  - commands: [run-batch]
    text: [-i, --input-file, -o, --output-file, --output-tmp-dir, --chat-template, --model, --replicas, --device,
      --tokenizer, --revision, --dtype, --load-format, --reasoning-parser, --generation-config]
    json: [--default-chat-template-kwargs]
    repeated: [--served-model-name, --lora-modules]
    integer: [--seed, --cpus-per-replica, --tensor-parallel-size, --max-model-len, --max-num-seqs,
      --max-num-batched-tokens, --kv-cache-memory-bytes]
    number: [--gpu-memory-utilization]
    switch: [--trust-remote-code, --enable-prefix-caching, --enable-chunked-prefill, --enforce-eager,
      --enable-reasoning]
    bare: [--overwrite, --verbose]
  - commands: [report]
    text: [--gold-column]
    bare: [--json, --verbose]

output columns:
  - job: {sampling_params: {structured_outputs: {choice: [a, b], score_choices: true}}}
    columns: {confidence: double}
  - job: {chunk_tokens: 50, sampling_params: {structured_outputs: {json: {type: string, x-quote: true}}}}
    columns:
      spans: "list<element: struct<path: string, start: int64, end: int64>>"
      chunks: "list<element: struct<start: int64, end: int64, generated_text: string, error: string>>"
  - job: {chunk_tokens: 50, merge_chunks: false}
    columns: {chunk_index: int32, chunk_start: int64, chunk_end: int64}

# Of `rayform report --json` with a gold column.
report keys: [rows, samples, valid, cut_off, invalid, failed, causes, finished, warnings, input_tokens,
  generated_tokens, num_input_tokens, num_generated_tokens, distributions, accuracy, gold_rows, fields, nested_fields,
  mistakes]
