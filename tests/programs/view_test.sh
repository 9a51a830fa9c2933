# What a run shows of itself.

# after WORD LINE_START: the number that follows the word, on the last such line of the output.
after() { grep "^$2" out | awk -v word="$1" '{ for (i = 1; i < NF; i++) if ($i == word) last = $(i + 1) } END { print last + 0 }'; }
before() { grep "^$2" out | awk -v word="$1" '{ for (i = 2; i <= NF; i++) if ($i == word) last = $(i - 1) } END { print last }'; }
mean_of() { pick "$@" | awk '{ for (i = 1; i <= NF; i++) sum += $i; print sum / NF }'; }

test_lines_hold_the_averages_since_the_line_before() {
    train --max_steps 6 --logging_freq 2 --logging_freq_for_avg 3 --precision fp16 --lr 0.01
    near "$(after loss "step 4/6")" "$(mean_of "$(field loss)" 3 4)" 3e-5
    near "$(after loss "average of steps 4 to 6")" "$(mean_of "$(field loss)" 4 5 6)" 3e-5
    near "$(after loss "average of steps 1 to 6")" "$(mean_of "$(field loss)" 1 2 3 4 5 6)" 3e-5
    near "$(after grad "step 6") $(after weights "step 6")" "$(pick "$(field grad_norm)" 0) $(pick "$(field param_norm)" 0)" 5e-3
    same "$(after zeros "step 6") $(after scale "step 6")" "$(pick "$(field zero_gradients)" 0) $(pick "$(field loss_scale)" 0)"
    same "$(grep -c "$(printf '[\033\r]')" out || :)" 0
}

# Two layers of 12 x 32^2 weights, a head of 256 x 32, and 8.5 keys for a query on average.
test_the_speed_counts_a_steps_products_on_any_layout() {
    for layout in "" "--nproc 4 --tensor_parallel_degree 2 --activation_checkpointing 1"; do
        # shellcheck disable=SC2086 # a list of flags
        train --peak_tflops 1e-6 $layout
        tokens=$(before tokens/s average) flops=$(before TFLOP/s average)
        near "$flops" "$(awk "BEGIN { print $tokens * (6 * (2 * 12 * 32 ^ 2 + 256 * 32) + 12 * 2 * 32 * 8.5) / 1e12 }")" 1e-2
        near "$(after MFU average)" "$(awk "BEGIN { print $flops * 1e8 }")" 1e-2
        near "$tokens" "$(awk "BEGIN { print $(before samples/s average) * 16 }")" 1e-2
    done
}

test_timers_give_the_least_and_the_most_over_the_ranks() {
    train --timers 1 --nproc 3 --logging_freq 2 --checkpoint_dir saves --checkpoint_freq 2 --hidden_width 64
    has out "ms a step:  data " forward_backward update validation
    holds "$(after checkpoint "  ms") > 0 && $(after forward_backward "  ms") > 0"
    same "$(awk '/ms a step/ { for (i = 1; i < NF; i++) if ($i == "to") pairs += $(i - 1) <= $(i + 1) } END { print pairs }' out)" 15
}

test_the_curve_runs_from_the_first_loss_to_the_last() {
    train --max_steps 20 --lr 0.01
    same "$(grep -c '^ *[0-9.]* |' out) $(tr -cd '*' <out | wc -c | xargs)" "12 20"
    near "$(sed -n 's/ |\*.*//p' out)" "$(pick "$(field loss)" 1)" 1e-3
    same "$(grep 'at step' out | xargs)" "at step 1 20"
}

test_a_terminal_gets_a_bar() {
    script -qec true /dev/null >/dev/null 2>&1 </dev/null || skip "install util-linux's script"
    run 0 script -qec "'$build/train' --device cpu --num_layers 1 --use_synthetic_data 1 --max_steps 4 --logging_freq 2" \
        /dev/null </dev/null
    has out "[##########..........] 50%  step 2/4" "$(printf '\r\033[Kstep 4/4')"
}

test_the_thresholds_of_ci_set_the_exit_status() {
    set -- --ci 1 --time_to_train 1e9 --throughput 1e-9 --loss 6
    train "$@"
    same "$(sed -n 's/.*SMP_METRIC.*__Loss__//p' out)" "$(pick "$(field loss)" 0)"
    has out __Time_to_train__ __samples/second__
    for limit in time_to_train=1e-9 throughput=1e+15 loss=1; do
        run 1 tiny "$@" --$limit
        has err "error: " "--${limit%=*} is"
    done
}
