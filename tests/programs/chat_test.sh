# Conversations in the trainer and in build/generate, mostly with bytes for tokens.

# rows FILE LINE...: writes the lines, with ' for ".
rows() {
    to=$1
    shift
    printf '%s\n' "$@" | tr "'" '"' >"$to"
}

on_chats() { tiny --max_context_width 256 --max_steps 1 --train_batch_size 1 --shuffle 0 --save_final_model 0 "$@"; }

# first_sample FILE FLAG...: prints it, with its targets in [[ ]].
first_sample() {
    run 0 on_chats --chat_template plain --show_samples 1 --training_dir "$@"
    sed -n 's/^sample 1: //p' out
}

# row_is_refused TEXT ROW FLAG...
row_is_refused() {
    rows bad.jsonl "$2"
    cause=$1
    shift 2
    run 1 on_chats --chat_template plain --training_dir bad.jsonl "$@"
    has err "bad.jsonl, line 1: " "$cause"
}

hi="{'role': 'user', 'content': 'Hi'}"
yo="{'role': 'assistant', 'content': 'Yo'}"

test_each_form_of_a_conversation_gives_the_same_sample() {
    want='System:\nBe kind.\nUser:\nHi\nAssistant:\n[[Yo\x00\n]]'
    system="{'role': 'system', 'content': 'Be kind.'}"
    for row in "{'messages': [$system, $hi, $yo], 'text': 'other', 'prompt': 'Hi'}" \
        "{'system': 'Be kind.', 'messages': [$system, $hi, $yo], 'tools': [], 'id': 7}" \
        "{'system': 'Be kind.', 'conversations': [{'from': 'Human', 'value': 'Hi'}, {'from': 'gpt', 'value': 'Yo'}]}" \
        "{'messages': [$system, $hi, {'role': 'assistant', 'tool_calls': null, 'content': [{'type': 'text', 'text': 'Y'}, {'type': 'text', 'text': 'o'}]}]}" \
        "{'prompt': [$system, $hi], 'completion': [$yo]}" \
        "{'system': 'Be kind.', 'instruction': 'Hi', 'input': '', 'output': 'Yo', 'text': 'other'}" \
        "{'messages': [{'role': 'developer', 'content': 'Be kind.'}, $hi, $yo]}" \
        "{'System Prompt (optional)': 'Be kind.', 'Notes': 'a', 'Question': 'Hi', 'Answer': 'Yo'}"; do
        rows a.jsonl "$row"
        same "$(first_sample a.jsonl)" "$want"
    done
    has out "1 conversation of" "chat template: plain, with the answers as targets"
    has err 'not part of the conversations: "Notes"'
    rows a.jsonl "{'chat': [$system, $hi, $yo], 'system': 'Be kind.', 'q': 'Hi', 'a': 'Yo'}"
    same "$(first_sample a.jsonl --messages_column chat)" "$want"
    same "$(first_sample a.jsonl --prompt_column q --completion_column a)" "$want"
}

test_the_targets_are_the_answers_that_are_to_be_learned() {
    rows a.jsonl "{'messages': [{'role': 'user', 'content': 'Yo'}, $yo, $hi, {'role': 'assistant', 'content': 'No', 'weight': 0}, $hi, $yo]}"
    same "$(first_sample a.jsonl)" 'User:\nYo\nAssistant:\n[[Yo\x00\n]]User:\nHi\nAssistant:\nNo\x00\nUser:\nHi\nAssistant:\n[[Yo\x00\n]]'
    rows a.jsonl "{'prompt': [$hi, $yo, $hi], 'completion': [$yo]}"
    same "$(first_sample a.jsonl)" 'User:\nHi\nAssistant:\nYo\x00\nUser:\nHi\nAssistant:\n[[Yo\x00\n]]'
    rows a.jsonl "{'instruction': 'Add', 'input': '1 and 2', 'output': 3, 'history': [['Hi', 'é']]}"
    same "$(first_sample a.jsonl)" 'User:\nHi\nAssistant:\n[[é\x00\n]]User:\nAdd\n\n1 and 2\nAssistant:\n[[3\x00\n]]'
    rows a.jsonl "{'messages': [$hi, {'role': 'assistant', 'content': ''}, $hi, $yo]}"
    same "$(first_sample a.jsonl)" 'User:\nHi\nAssistant:\n\x00\nUser:\nHi\nAssistant:\n[[Yo\x00\n]]'
    rows a.jsonl "{'question': 'Translate', 'input': 'a', 'answer': '[{\\'role\\': \\'user\\', \\'content\\': 1}]'}"
    same "$(first_sample a.jsonl)" 'User:\nTranslate\n\na\nAssistant:\n[[[{"role": "user", "content": 1}]\x00\n]]'
    rows a.jsonl "{'messages': [$hi, $yo]}"
    same "$(first_sample a.jsonl --assistant_only_loss 0)" 'U[[ser:\nHi\nAssistant:\nYo\x00\n]]'
}

test_rows_that_were_read_before_keep_their_meaning() {
    rows a.jsonl "{'prompt': 'Hi', 'completion': 'Yo'}"
    same "$(first_sample a.jsonl)" 'Hi[[Yo\x00]]'
    has err "--chat 1 puts them through the chat template"
    same "$(first_sample a.jsonl --chat 1)" 'User:\nHi\nAssistant:\n[[Yo\x00\n]]'
    rows a.jsonl "{'q': 'Hi', 'a': 'Yo'}"
    same "$(first_sample a.jsonl --prompt_column q --completion_column a --chat 0)" 'Hi[[Yo\x00]]'
    rows a.jsonl "{'messages': [$hi, $yo], 'text': 'a document'}"
    same "$(first_sample a.jsonl --chat 0 --max_context_width 4)" 'a[[ doc]]'
    train --training_dir a.jsonl --max_context_width 4 --show_samples 1 --shuffle 0
    has out "sample 1: a[[ doc]]"
}

test_tool_calls_are_shown_or_refused() {
    cat >tools.jinja <<-'END'
		{% for tool in tools or [] %}{{ tool | tojson }};{% endfor %}
		{% for m in messages %}{{ m.role }}:{{ m.content }}
		{%- for call in m.tool_calls or [] %}{{ call.function.name }}({{ call.function.arguments.word }}){% endfor %}
		{{- eos_token }}{% endfor %}{{ 'assistant:' if add_generation_prompt }}
	END
    want='{"name": "say"};user:Hi\x00assistant:[[say(Yo)\x00]]tool:done\x00assistant:[[Yo\x00]]'
    call="{'role': 'assistant', 'content': null, 'tool_calls': [{'function': {'name': 'say', 'arguments': '{\\'word\\': \\'Yo\\'}'}}]}"
    result="{'role': 'tool', 'content': 'done'}"
    rows a.jsonl "{'tools': [{'name': 'say'}], 'messages': [$hi, $call, $result, $yo]}"
    same "$(first_sample a.jsonl --chat_template tools.jinja)" "$want"
    rows a.jsonl "{'tools': '[{\\'name\\': \\'say\\'}]', 'conversations': [$hi, {'from': 'function_call', 'value': '{\\'name\\': \\'say\\', \\'arguments\\': {\\'word\\': \\'Yo\\'}}'}, {'from': 'observation', 'value': 'done'}, $yo]}"
    same "$(first_sample a.jsonl --chat_template tools.jinja)" "$want"
    row_is_refused "leaves out a tool call" "{'messages': [$hi, $call]}"
    row_is_refused 'leaves out the list of "tools"' "{'tools': [{'name': 'say'}], 'messages': [$hi, $yo]}"
    echo "{% for m in messages if m.role in ['user', 'assistant'] %}{{ m.content + eos_token }}{% endfor %}" >two.jinja
    row_is_refused "leaves out the results of tools" "{'messages': [$hi, $result, $yo]}" --chat_template two.jinja
    row_is_refused "leaves out a system prompt" "{'system': 'a', 'messages': [$hi, $yo]}" --chat_template two.jinja
    row_is_refused "leaves out a system prompt" "{'messages': [{'role': 'developer', 'content': 'a'}, $hi, $yo]}" --chat_template two.jinja
    echo "{% for m in messages %}{{ raise_exception('no') if m.role == 'tool' else m.content + eos_token }}{% endfor %}" >strict.jinja
    row_is_refused 'the list of "tools"' "{'tools': [{'name': 'say'}], 'messages': [$hi, $yo]}" --chat_template strict.jinja
}

test_rows_that_would_teach_the_wrong_thing_are_refused() {
    row_is_refused 'message 2 of "messages" has the role "Anna"' "{'messages': [$hi, {'role': 'Anna', 'content': 'a'}]}"
    row_is_refused "has no content" "{'messages': [$hi, {'role': 'assistant', 'content': null}]}"
    row_is_refused "such as an image" "{'messages': [{'role': 'user', 'content': [{'type': 'image'}]}, $yo]}"
    row_is_refused "other than 0 or 1" "{'messages': [$hi, {'role': 'assistant', 'content': 'a', 'weight': 0.5}]}"
    row_is_refused "contradicts" "{'messages': [$hi, {'role': 'assistant', 'content': 'a', 'masked': true}]}" --assistant_only_loss 0
    row_is_refused 'end before "completion"' "{'messages': [$hi], 'completion': 'Yo'}"
    row_is_refused '"label" is false' "{'prompt': [$hi], 'completion': [$yo], 'label': false}"
    row_is_refused "differs from the system prompt" "{'system': 'a', 'messages': [{'role': 'system', 'content': 'b'}]}"
    row_is_refused 'both "response" and "answer"' "{'question': 'a', 'answer': 'b', 'response': 'c'}"
    row_is_refused 'would not see "choices"' "{'question': 'a', 'choices': ['b'], 'answer': 0}"
    row_is_refused "question is missing" "{'instruction': null, 'input': '', 'output': 'a'}"
    row_is_refused 'has no "q"' "{'messages': [$hi, $yo]}" --prompt_column q
    row_is_refused "not UTF-8" "{'instruction': '$(printf 'caf\351')', 'output': 'a'}"
    row_is_refused "could not learn to stop" "{'messages': [$hi, $yo]}" --chat_template chatml
    printf '\n{{ messages | nothing }}' >broken.jinja
    row_is_refused "broken.jinja, line 2" "{'messages': [$hi, $yo]}" --chat_template broken.jinja
    rows a.jsonl "{'messages': [$hi, $yo]}" "{'text': 'a'}"
    run 1 on_chats --training_dir a.jsonl --chat_template plain
    has err 'line 2: the row has none of the columns messages'
    run 1 on_chats --training_dir a.jsonl
    has err "the model has no chat template"
    refused 1 "need rows of JSON" --chat 1
    refused 2 "cannot read missing.jinja" --chat_template missing.jinja
    refused 2 "takes a JSON object" --chat_template_kwargs thinking=0
}

test_the_cache_and_a_resume_know_the_template() {
    in_fp32
    rows a.jsonl "{'messages': [$hi, $yo]}" "{'messages': [$hi, $yo, $hi, $yo]}"
    echo "{% for m in messages %}{{ mark ~ m.content ~ eos_token }}{% endfor %}" >own.jinja
    set -- --training_dir a.jsonl --cache_dir cache --max_context_width 32 --lr_decay_iters 4
    same "$(first_sample a.jsonl --cache_dir cache --chat_template own.jinja)" 'Hi\x00[[Yo\x00]]'
    same "$(first_sample a.jsonl --cache_dir cache --chat_template own.jinja --chat_template_kwargs '{"mark": "+"}')" '+Hi\x00[[+Yo\x00]]'
    train "$@" --chat_template own.jinja
    has out "2 conversations" 'end token: 0'
    whole=$(pick "$(field loss)" 3 4)
    train "$@" --chat_template own.jinja --max_steps 2 --checkpoint_dir saves
    rm own.jinja
    run 1 tiny "$@" --resume_from_checkpoint saves --chat_template plain
    has err "--new_data 1"
    train "$@" --resume_from_checkpoint saves --nproc 2 --train_batch_size 2
    near "$(field loss)" "$whole" 1e-5
    run 0 "$build/export" --checkpoint saves --model_dir exported
    has exported/chat_template.jinja "mark ~ m.content"
}

# The model learns to answer a second "Hi" otherwise than the first, which it can do only if it sees the conversation.
make_chat_model() {
    rows a.jsonl "{'messages': [$hi, $yo, $hi, {'role': 'assistant', 'content': 'Again?'}]}"
    train --training_dir a.jsonl --chat_template plain --max_context_width 64 --train_batch_size 1 --max_steps 150 --lr 0.01 \
        --model_dir tuned "$@"
}

talk() { run 0 "$build/generate" --model_dir tuned --chat 1 --device cpu --threads 1 "$@"; }

test_a_tuned_model_holds_a_conversation() {
    make_chat_model --sample_prompt Hi --sample_tokens 20 --sample_temperature 0
    same "$(tail -n 1 out)" "Yo"
    printf '\357\273\277Hi\r\n\r\nHi' >typed
    talk <typed
    same "$(cat out err | xargs)" "Yo Again?"
    talk --prompt Hi --max_new_tokens 1
    same "$(cat out)" "Y"
    has err "cut off after 1 tokens, by --max_new_tokens"
    printf 'Hi\nHi\nHi\n' >typed
    talk <typed
    has err "no longer sees the first turns"
    same "$(head -n 2 out | xargs)" "Yo Again?"
    run 1 "$build/generate" --model_dir tuned --chat 1 --device cpu --prompt "$(text 100)"
    has err "the model's context has only 64"
    run 2 "$build/generate" --model_dir tuned --system_prompt Hi
    has err "need --chat 1"

    echo '{"do_sample": true, "temperature": 50, "top_k": 0}' >tuned/generation_config.json
    talk --prompt Hi --max_new_tokens 8
    differ "$(od -c out)" "$(echo Yo | od -c)"
    talk --prompt Hi --top_k 1
    same "$(cat out)" "Yo"
    rm tuned/chat_template.jinja
    run 1 "$build/generate" --model_dir tuned --chat 1 --device cpu --prompt Hi
    has err "the model has no chat template"
}

test_a_base_model_gets_the_template_and_the_token_that_ends_a_turn() {
    train --tokenizer "$root/tests/fixtures/tokenizers/neox.json" --max_context_width 32 --max_steps 1 --model_dir base
    run 0 "$build/export" --model_id base --add_tokens '<|im_start|>,<|im_end|>' --model_dir wider
    echo '{"chat_template": "{{ broken"}' >wider/tokenizer_config.json
    train --model_id wider --max_steps 1 --save_final_model 0
    rows a.jsonl "{'messages': [$hi, $yo]}"
    train --model_id wider --training_dir a.jsonl --max_context_width 32 --chat_template chatml --model_dir tuned --show_samples 1
    has out '<|im_start|>assistant\n[[Yo<|im_end|>\n]]' 'which is "<|im_end|>"'
    end=$(sed -n 's/^end token: \([0-9]*\),.*/\1/p' out)
    tr -d ' \n' <tuned/config.json >ends
    has ends ",$end]"
    has tuned/chat_template.jinja "<|im_end|>"
    run 1 grep -q chat_template tuned/tokenizer_config.json
    train --model_id wider --training_dir a.jsonl --max_context_width 32 --chat_template tuned --show_samples 1 --save_final_model 0
    has out '[[Yo<|im_end|>\n]]'
    set -- --training_dir a.jsonl --max_context_width 32
    refused 1 "add --lora_trained 'tokens.*'" "$@" --model_id wider --chat_template chatml --lora_rank 2

    # The template stays with the weights, whichever copy of the tokenizer is named.
    mkdir bare && cp tuned/tokenizer* bare
    train "$@" --model_id tuned --tokenizer bare --checkpoint_dir saves --model_dir again
    run 0 "$build/export" --checkpoint saves --tokenizer wider --model_dir exported
    for folder in again exported; do run 0 cmp $folder/chat_template.jinja tuned/chat_template.jinja; done
}
