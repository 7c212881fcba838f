# The search, for evaluate.py, translate.py and transcribe.py. docs/search.md and docs/searches.md explain each key.
# A key left at null takes the checkpoint's own value, or else widebeam's. Every run prints the values that it used.

B: null                   # the beam's width
alpha: null               # outputs are ranked by log-probability / length^alpha, so a larger alpha favours longer ones
rule: null                # when hypotheses finish: classic, competing, transformers, ctranslate2 or whisper
algorithm: null           # beam, sample, best_first or exact
n_best: null              # how many outputs to return for each line
max_len: null             # the most output tokens; unset, follows each source's length, or the checkpoint's limit
min_len: null             # the fewest output tokens
early_stopping: null      # for rule=transformers: false, true or never
patience: null            # for rule=ctranslate2 or whisper: stop when B * patience hypotheses have finished

# Bans and penalties
no_repeat_ngram: null     # no n-gram of this size occurs twice, or 0 for no limit
repetition_penalty: null  # above 1, a token that has been used becomes less likely
banned_tokens: null       # token ids or words, such as [7, 9, Auto]
banned_sequences: null    # lists of token ids, or texts, such as [[7, 9], 'zum Beispiel']
forced_first: null        # the id of the first output token
forced_last: null         # the id of the token that ends an output at max_len
end_tokens: null          # the token ids that end an output; unset, the model's EOS
renormalize: null         # apply the softmax again after the bans and penalties

# Scoring
length_penalty: null      # the formula that uses alpha: power or gnmt
beta: null                # the weight of GNMT's coverage penalty
length_reward: null       # a bonus for each output token
prune_margin: null        # drop candidates that score this far below the best
attention: null           # return each output's attention to its source
anti_lm_weight: null      # the weight of the model given as anti_lm=, if any
anti_lm_steps: null       # apply anti_lm to this many first tokens only; unset, all
reverse_weight: null      # the weight of the model given as reverse=, if any
mbr: null                 # choose the output that agrees most with the others, by chrf or bleu

# Diverse beam search
groups: null              # split the beam into this many groups
diversity: null           # the penalty for a token that an earlier group has just chosen

# For algorithm=sample
temperature: null         # for algorithm=sample: below 1, likely tokens become more likely
top_k: null               # sample from this many most likely tokens, or 0 for all
top_p: null               # sample from the most likely tokens that add up to this probability
epsilon: null             # never sample a token with less than this probability
seed: null                # the same seed draws the same samples

# For algorithm=exact
node_budget: null         # for algorithm=exact: give up a sentence's proof after this many prefixes
