#!/bin/sh
# Writes each target's first inputs into FOLDER/TARGET, and some dictionaries into FOLDER/.TARGET:
#   sh tests/fuzz/seeds.sh FOLDER
set -eu
export LC_ALL=C
root=$(cd "$(dirname "$0")/../.." && pwd)
fixtures=$root/tests/fixtures
mkdir -p "$1/parts"
cd "$1/parts"

# seed TARGET NAME: the input is standard input.
seed() {
    mkdir -p "../$1"
    cat >"../$1/$2"
}

# packed FILE...: the files as one input. NAME=FILE gives one another name.
packed() {
    for file; do
        case $file in *=*) name=${file%%=*} file=${file#*=} ;; *) name=${file##*/} ;; esac
        printf '\n==> %s <==\n' "$name"
        cat "$file"
    done
}

zeros() { dd if=/dev/zero bs="$1" count=1 2>/dev/null; }

seed json config <"$fixtures/llama/config.json"
printf '%s' '[{"\u00e9\ud83d\ude00\n": [-1.5e+3, 1., .5, 0]}, "é", True, None, false, 123456789012345678]' | seed json values
echo '{"a": NaN, "b": -Infinity}' | seed json python

packed "model.safetensors=$fixtures/llama/model-00002-of-00002.safetensors" | seed safetensors llama
header='{"a":{"dtype":"BF16","shape":[2,1],"data_offsets":[0,4]},"__metadata__":{"k":"v"},"b":{"dtype":"U8","shape":[],"data_offsets":[4,5]}}'
printf '\310\0\0\0\0\0\0\0%-200s12345' "$header" >model.safetensors
packed model.safetensors | seed safetensors small

echo 'To be, or not to be: that is the question.' | tee a.txt >README.md
printf '\1\0\2\0\3\0\4\0\5\0\6\0\7\0\10\0' >ids.bin
{ printf '\210\330\064\1\1\0\0\0\10\0\0\0' && zeros 1012 && cat ids.bin; } >llmc.bin
{ printf 'MMIDIDX\0\0\1\0\0\0\0\0\0\0\10\1\0\0\0\0\0\0\0\1\0\0\0\0\0\0\0\10\0\0\0' && zeros 16; } >ids.idx
echo '{"text": "a document"}' >text.jsonl
packed "$fixtures/arrow/train.jsonl" README.md | seed data rows
packed "rows=$fixtures/arrow/texts.jsonl" | seed data prompts
packed text.jsonl more.jsonl.gz=text.jsonl | seed data documents
packed a.txt b.txt.gz=a.txt | seed data texts
packed ids.bin | seed data bare
packed llmc.bin | seed data llmc
packed ids.bin ids.idx | seed data megatron

# Two ids and their labels, the row's place, and that of its page.
printf '\1\0\0\0\2\0\0\0\1\0\0\0\2\0\0\0\0\0\0\0\0\0\0\0\2\0\0\0\1\0\0\0\20\0\0\0\0\0\0\0\1' | seed cache row

printf "It's 12345  e\314\201 \341\204\200\341\205\241 <s> the<x> ab\r\n\n ab </s>and <y>\377 the other" >text
for style in llama2 llama3 mistral neox smollm gemma metaspace whitespace deepseek falcon; do
    packed "tokenizer.json=$fixtures/tokenizers/$style.json" text | seed tokenizer $style
done
echo '{"a": 0, "b": 1, "Ġ": 2, "ab": 3, "Ġab": 4, "<|endoftext|>": 5}' >vocab.json
printf '#version: 0.2\na b\nĠ ab\n' >merges.txt
echo '{"<y>": 7, "<x>": 6}' >added_tokens.json
echo '{"bos_token": {"content": "<s>", "lstrip": true}, "additional_special_tokens": ["</s>"]}' >special_tokens_map.json
echo '{"add_prefix_space": true, "added_tokens_decoder": {"6": {"content": "<x>", "rstrip": true}}}' >tokenizer_config.json
packed vocab.json merges.txt added_tokens.json special_tokens_map.json text | seed tokenizer gpt2
packed vocab.json merges.txt tokenizer_config.json text | seed tokenizer configured

number=0
while read -r line; do
    number=$((number + 1))
    printf '%s\n%s' "$line" "It's  12345 ab,é 日本 aab" | seed pattern $number
done <<-'END'
	'(?i:[sdmt]|ll)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,2}| ?[^\s\w]++[\r\n]*|\s+(?!\S)|\s+
	(?=(\d{3})+(?!\d))|a*?b$|(a|ab){2,}\z
	[\p{Han}\x{e9}-\u00ff&&[^\P{Lo}]]+|(?i)\x61.??\h{,2}
END

request='{"messages": [{"role": "system", "content": " é\n"}, {"role": "user", "content": [{"type": "text", "text": "a b"}]},
{"role": "assistant", "content": "", "tool_calls": [{"name": "f", "arguments": {"x": [1.5, null, true]}}]},
{"role": "tool", "content": "ΑΣ"}, {"role": "assistant", "content": "b", "reasoning_content": "c"}], "variables": {"n": 2}}'
request=$(printf '%s' "$request" | tr '\n' ' ')
number=0
while read -r line; do
    number=$((number + 1))
    printf '%s\n%s' "$request" "$line" | seed template $number
done <<-'END'
	{% for m in messages %}<{{ m.role }}>{{ m.content | trim + '</s>' }}{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}
	{% for i in range(messages | length) %}<a>{{ messages[i].content }}{% for t in messages[i:] if t.role == 'tool' %}<r>{% endfor %}{% endfor %}
	{%- for m in messages -%} <a><t>{{ m.reasoning_content }}</t>{{ m.content }} {%- endfor %}{{ '<a><t></t>' if add_generation_prompt }}
	{% macro say(m, end='.') %}{% generation %}{{ m.get('content') ~ end }}{% endgeneration %}{% endmacro %}{{ say(messages[-1]) }}
	{% set ns = namespace(a=[]) %}{% for k, v in messages[2] | dictsort %}{% set ns.a = ns.a + [v, loop.last] %}{% else %}{% endfor %}{{ ns }}
	{{ messages | selectattr('role', 'in', ['user']) | map(attribute='content.0') | list | tojson(indent=n, sort_keys=true) }}
	{% set a | upper %}{{ messages[0].content[::-1].split('\x41', 1)[0].rstrip('\n') }}{% endset %}{# c #}{% raw %}{{{% endraw %}{{ a }}
	{{ '%5.1f %s' % (2 ** n / 3, {'a': (1,)}) }}{{ '{}'.format(1e3 // 7 | round) }}{{ not 1 < n <= 0x3 or '1_0' | int is odd }}
	{% with a = 'b a' | safe %}{% filter indent %}{{ a.replace('a', '<') | sort | unique | join(a) | title }}{% endfilter %}{% endwith %}
END

echo '{"eos_token_id": [1, 2]}' >generation_config.json
for family in gpt2_untied gpt_neox llama mixtral; do
    packed generation_config.json "$fixtures/$family/config.json" "$fixtures/$family"/model*.* | seed model $family
done

sed 's/"xxh64": "[0-9a-f]*"/"xxh64": "0000000000000000"/' "$fixtures/checkpoint-v1/manifest.json" >manifest.json
packed manifest.json "$fixtures"/checkpoint-v1/rank-* | seed checkpoint v1
packed manifest.json | seed checkpoint manifest

for folder in ids/validation texts; do
    packed "$fixtures/arrow/$folder/state.json" "$fixtures/arrow/$folder"/*.arrow | seed arrow "${folder%/*}"
done

echo '{"num-layers": 2, "hidden_size": 32, "num_attention_heads": 2, "max_position_embeddings": 16,}' >a.yml
printf 'a slots=4\n# spare\nb slots=2\n' >hosts
number=0
while read -r line; do
    echo "$line" | tr '|' '\n' >b.yml
    number=$((number + 1))
    packed a.yml b.yml hosts | seed config $number
done <<-'END'
	optimizer:|  type: Adam|  params: {lr: &r 1e-3, betas: [0.9, 0.95]}|min_lr: *r|train_iters: 1_000|wandb_team: ~
	hostfile: hosts|include: a:0,1@b|num_nodes: 2|zero_optimization: {stage: 1}|fp16: {enabled: True}|use_mup: no
	attention_config: [[[global, bigbird], all]]|sparsity_config: {block: 2, global_block_indices: [0]}|activation: geglu
	num_gpus: 4|num_nodes: 1|pipe_parallel_size: 2|train_batch_size: 8|gas: 2|data_path: x|split: 9,1|load: s|save: s
	optimizer: {type: OneBitAdam}|lr_decay_iters: 9|tokenizer_type: CharLevelTokenizer|pos_emb: rotary|norm: rmsnorm
END
while read -r line; do
    number=$((number + 1))
    echo "$line" | seed flags $number
done <<-'END'
	--training_dir a,b --train_data_weights 3,1 --split=98,2 --lr 1e-4 --shuffle True --max-steps 1e3 --precision bf16
	--dry_run 1 --nproc 8 --tensor_parallel_degree 2 --pipeline_parallel_degree 2 --partition_assignment 2,2 --zero_stage 1
	--use_synthetic_data 1 --rampup_batch_size 2,2,10 --global_batch_size 8 --train_batch_size 2 --limit_val_batches 0.5
	--dry_run 1 --attention_config local,sparse_variable,2 --local_window_blocks 1,2 --model_type llama_v2 --moe 1
	--dataset_path d --lr_scheduler_type cosine --checkpoint_dir a b --extra_save_iters 1,2 --sharding_strategy hybrid_shard
	--sample_prompt -h --help=model-id
END

# The flags of the trainer's table, and the words that the other readers know.
sed -n 's/^ *[A-Z]*(\([a-z0-9_]*\),.*/" --\1 1 "/p' "$root/apps/train/table.c" >../.flags
printf '" %s "\n' --help -h all >>../.flags
words() { (cd "$root" && cat "$@") | tr '"' '\n' | grep -E '^[a-zA-Z][a-zA-Z0-9_.]{1,50}$' | sort -u; }
words apps/train/neox.c | sed 's/.*/"\\x0A&: 2\\x0A"/' >../.config
words src/text/tokenizer_files.c src/text/tokenizer_steps.c src/text/pre_tokenizer_json.c | sed 's/.*/"\\"&\\""/' >../.tokenizer
words src/store/hf_config.c | sed 's/.*/"\\"&\\": 2,"/' >../.model
{
    (cd "$root" && cat apps/chat/jinja_*.c) | tr '"' '\n' | grep -E '^[a-z_0]{2,20}$' | sort -u
    printf '%s\n' '{{ ' ' }}' '{% ' ' %}' ' | ' ' is ' messages loop
} | sed 's/.*/"&"/' >../.template
packed "$fixtures/tables/chats.jsonl" | seed rows messages
echo '[{"instruction": "a", "input": "b", "output": 1, "history": [["c", "d"]], "system": "e"}]' >a.json
packed a.json | seed rows alpaca
cat >a.jsonl <<-'END'
	{"tools": "[{}]", "conversations": [{"from": "human", "value": [{"text": "a"}]}, {"from": "function_call", "value": "{'name': 'f'}"}]}
	{"prompt": "[{'role': 'user', 'content': 'a'}]", "completion": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{}"}]}]}
END
packed a.jsonl | seed rows tools

echo '{"model_type": "llama", "vocab_size": 2, "hidden_size": 2, "intermediate_size": 2, "num_hidden_layers": 1, "num_attention_heads": 1,
    "max_position_embeddings": 2}' >config.json
echo '{"peft_type": "LORA", "r": 1, "lora_alpha": 2, "target_modules": ["q_proj"], "modules_to_save": null}' >adapter_config.json
name=base_model.model.model.layers.0.self_attn.q_proj
header="{\"$name.lora_A.weight\":{\"dtype\":\"F16\",\"shape\":[1,2],\"data_offsets\":[0,4]},"
header="$header\"$name.lora_B.weight\":{\"dtype\":\"F16\",\"shape\":[2,1],\"data_offsets\":[4,8]}}"
printf '\0\1\0\0\0\0\0\0%-256s12345678' "$header" >adapter_model.safetensors
packed config.json adapter_config.json adapter_model.safetensors | seed adapter llama

cd .. && rm -r parts
