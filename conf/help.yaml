# What --help says about the keys, by section. A key that has a line in another file here is explained on that line.
# The text after "; unset, " is shown as the default of a null key. A mapping gives a command a text of its own.

Model:
  checkpoint:
    default: a run of train.py, a Hugging Face directory or hub name, or a LoRA adapter, or [a,b] for an ensemble; unset, the newest finished run
    train: a model to fine-tune; unset, a new model is trained
    transcribe: a Whisper model, as a directory or a hub name; unset, none, so it must be given
  revision: a branch, tag or commit of a checkpoint on the hub; unset, main
  subfolder: the model's subdirectory in the checkpoint
  task:
    default: an entry of the checkpoint's task table, such as translation_en_to_de; unset, that of a fine-tuned model
    transcribe: transcribe, or translate for English text; unset, the checkpoint's own, or else transcribe
  source_prefix: text to put before every source; unset, the task's prompt
  source_lang: the source language of a multilingual model; unset, the checkpoint's own
  target_lang: the target language of a multilingual model; unset, the checkpoint's own
  chat: put each line in the model's chat template, as a user's message; unset, false
  max_source_len: the maximum source length, in tokens; unset, the model's own limit
  anti_lm: a language model whose log-probability is subtracted, for MMI decoding
  reverse: a target-to-source model that reranks the outputs
  reverse_prefix: the source_prefix of that model

Input and output:
  input:
    default: the file to translate; unset, standard input
    transcribe: an audio or video file, a directory, a list such as [a.mp3,b.wav], or - for standard input; unset, none, so it must be given
  output:
    default: the file to write; unset, standard output
    train: the run's directory, which must be new or empty; unset, a new one under runs/
    evaluate: the directory for the results; unset, a new one under outputs/, or for a sweep under multirun/
    transcribe: the file to write, or DIRECTORY/ for one file per recording; unset, standard output
  input_format: text or jsonl; unset, chosen by the input's extension
  format:
    default: the output's format, text or jsonl; unset, chosen by the output's extension
    transcribe: the output's format, text, jsonl, srt or vtt; unset, chosen by the output's extension
  resume:
    default: continue an interrupted run into output
    train: continue the run in output, or else the newest unfinished run
  source: a file with one source on each line, or a table of pairs; unset, the training run's split
  reference: a file with one reference on each line, or [a,b] for several; unset, the training run's split
  data.file: a table of pairs to score, as TSV, CSV or JSON Lines
  data.source: the table's source column, by heading, language or number; unset, found from the headings
  data.target: the table's target column; unset, found from the headings
  data.split: which split to score, val or test; unset, test
  test_set: one of sacrebleu's test sets, such as wmt14/full, which is downloaded
  langpair: the direction of test_set, such as en-de; unset, that of task
  encoding: the encoding of the input files
  truncate: cut a source that exceeds the maximum length, instead of rejecting it
  split_sentences: translate one sentence at a time; unset, true for pretrained translation models
  protect: copy links, placeholders, tags and code instead of translating them; unset, true where sentences are split

Constraints:
  glossary: a table of terms and the translations that they must get
  glossary_columns: its source and target columns, such as [en,de] or [1,3]; unset, found from the headings
  glossary_encoding: the encoding of the glossary
  allowed: a file that lists the only permitted outputs, one on each line
  hotwords: phrases to favour, as a list or a file with one on each line
  hotword_bonus: the score that a hotword's tokens earn; unset, 4

Speech:
  language: the spoken language, as a code or a name; unset, the checkpoint's own, or else detected
  audio_track: which audio track of a file to read, counted from 0; unset, the first default track
  prompt: text that Whisper takes to precede each window, to suggest a style
  timestamps: divide each window into timed segments; unset, true unless beam.n_best is over 1
  sequential: seek through a recording as openai-whisper does, instead of cutting it at pauses
  vad: decode only what the voice detector takes for speech
  retry: decode a repetitive or improbable window again

Scoring:
  metric:
    default: bleu, chrf, ter, rouge, rouge1, rouge2, wer, exact or FILE.py:FUNCTION; unset, the training run's, or wer for Whisper, or else bleu
    train: the metric that chooses the weights to keep, with the choices of evaluate.py, such as chrf; unset, bleu
  lower_is_better: whether a lower value of your metric function is better
  tokenize: one of sacrebleu's tokenisers; unset, chosen by the target language
  lowercase: ignore case
  normalize: apply Whisper's text normalisation first; unset, true only for the WER of recordings
  samples: how many outputs to print
  tolerance: how much score a sweep's recommendation may give up for speed; unset, 0.5, or 0.2 for WER, or 1% for a function
  analysis: count search errors and model errors
  analysis_line: the line whose search tree the report draws; unset, the worst case of the analysis

Server:
  host: the address to listen on. Any but a loopback address needs api_key
  port: the port to listen on
  api_key: the key that clients must send; unset, the value of WIDEBEAM_API_KEY, if any
  max_requests: the maximum number of requests that wait or run
  max_body_kb: the maximum size of a text request's body
  max_texts: the maximum number of texts in a request
  max_characters: the maximum number of characters in a request's texts
  max_B: the maximum beam width that a request may ask for
  max_output: the maximum output length that a request may ask for, in tokens
  max_audio_mb: the maximum size of a recording
  max_audio_minutes: the maximum duration of a recording

Hardware:
  device: auto, cpu, cuda or cuda:N. auto takes a GPU if there is one
  precision:
    default: auto, float32, float16, bfloat16 or int8. auto is float32 on a CPU, and half precision on a GPU
    train: auto, float32, or mixed bfloat16 or float16. auto is float32 on a CPU, and mixed on a GPU
  workers: CPU threads that each decode a batch; unset, one for each available core
  batch_size: the maximum number of sentences in a worker's batch; unset, chosen for the device and the model
  memory_mb: the memory for decoding, besides the weights; unset, chosen for the device and the model
  cuda_graphs: replay each GPU step as a CUDA graph

Data:
  data.name: the kind of corpus, which data= sets

Network:
  model.architecture: the kind of network, which model= sets
