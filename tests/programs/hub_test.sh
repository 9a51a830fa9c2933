# Models by name, from hub_server.c on the loopback interface. Its first comment describes `hub`, `faults` and `requests`.

first=1111111111111111111111111111111111111111
second=2222222222222222222222222222222222222222
model=cache/models--org--tiny
snapshot=$model/snapshots/$first
weights=model.safetensors

# etag_of FILE: weights are in LFS, and all else is in git.
etag_of() {
    case $1 in
    *.safetensors) sha256sum <"$1" ;;
    *) { printf 'blob %d\0' "$(wc -c <"$1")" && cat "$1"; } | sha1sum ;;
    esac | cut -d ' ' -f 1
}

# commit REPO COMMIT: starts a commit, to which the main branch moves.
commit() {
    published=hub/$1/$2
    mkdir -p "$published"
    echo "$2" >"$published/commit"
    ln -sfn "$2" "hub/$1/main"
}

# publish FILE [TEXT]: adds a file to that commit. Its contents are the text, or else standard input.
publish() {
    if [ $# -gt 1 ]; then printf '%s\n' "$2"; else cat; fi >"$published/$1"
    etag_of "$published/$1" >"$published/$1.etag"
}

# Starts the server with the model org/tiny, whose weights have 108894 bytes.
serve() {
    mkdir faults
    : >requests
    commit org/tiny $first
    publish config.json '{"model_type": "gpt2"}'
    publish tokenizer.json '{"model": {}}'
    seq 20000 | publish $weights
    read -r weights_etag <"$published/$weights.etag"
    blob=$model/blobs/$weights_etag

    "$build/hub_server" >addresses
    read -r server hub other_host other_port refusing <addresses
    trap 'kill "$server"' EXIT
    unset HF_HUB_OFFLINE TRANSFORMERS_OFFLINE HF_HUB_DISABLE_IMPLICIT_TOKEN HF_HUB_ETAG_TIMEOUT HF_HUB_DOWNLOAD_TIMEOUT
    export HF_ENDPOINT="$hub" HF_HOME=home HF_HUB_CACHE=cache no_proxy='*'
    ! HF_ENDPOINT=none "$build/hub_driver" small org/tiny 2>&1 | grep -q "needs libcurl" ||
        skip "install libcurl and libcrypto (libcurl4-openssl-dev and libssl-dev on Debian)"
}

# plant KIND-FILE FAULT...
plant() {
    planted=faults/$1
    shift
    printf '%s\n' "$@" >"$planted"
}

# driver [VARIABLE=VALUE...] ACTION NAME...
driver() (
    while [ "${1#*=}" != "$1" ]; do
        export "${1?}"
        shift
    done
    exec "$build/hub_driver" "$@"
)

# The same with a new log of requests, for a call that works and for one that gives one line of error.
fetch() {
    : >requests
    run 0 driver "$@"
}

fetch_fails() {
    : >requests
    run 1 driver "$@"
    same "$(grep -v '^notice: ' err | cut -c 1-7) $(cat out)" "error:  "
}

names_in() { (cd "$1" && echo *); }

# The offsets from which the server has sent the weights, or that file.
offsets() { sed -n "s/^sent ${1:-$weights} from //p" requests | xargs; }

has_weights() {
    run 0 cmp "hub/org/tiny/$first/$weights" "$snapshot/$weights"
    same "$(find cache -name '*.incomplete')" ""
}

# Leaves that many bytes of the weights in the cache, as a killed download does.
leave_incomplete() {
    rm -rf cache
    mkdir -p $model/blobs
    head -c "$1" "hub/org/tiny/$first/$weights" >"$blob.incomplete"
}

# ---- Names and settings ----

test_a_path_is_not_taken_for_a_name() {
    mkdir runs
    touch file
    ln -s nowhere dangling
    for name in gpt2 org/tiny Org_1/tiny-1.5B org/tiny@v1.0 gpt2@refs/pr/1 "org/tiny@$first" runs@main; do
        set -- "$@" is-name "$name"
    done
    run 0 driver "$@"
    same "$(uniq out)" yes

    set --
    for path in "" runs runs/tuned file dangling /gpt2 ./gpt2 ../gpt2 \~ \~/gpt2 a/b/c org/ "a b" a--b a..b .a a- a/b.git \
        a@ @main a@.. a@../b a@b/../c a@/b a@b//c a@b@c a@b%2F "a?b" "$(printf %097d 0)" "a@$(printf %0300d 0)"; do
        set -- "$@" is-name "$path"
    done
    run 0 driver "$@"
    same "$(uniq out)" no
    run 0 driver all runs/tuned small ./gpt2
    same "$(xargs <out)" "runs/tuned ./gpt2"
}

# This one also runs without libcurl. The cache is as Python leaves it where there are no links.
test_the_cache_is_where_huggingface_hub_has_it() {
    inside=models--gpt2/snapshots/$first
    for cache in user/.cache/huggingface/hub xdg/huggingface/hub home/hub old new user/sub; do
        mkdir -p "$cache/$inside" $cache/models--gpt2/refs
        touch "$cache/$inside/config.json" "$cache/$inside/$weights"
        printf %s $first >$cache/models--gpt2/refs/main
    done
    export HOME=user XDG_CACHE_HOME='' HF_HOME=''
    # shellcheck disable=SC2016,SC2088 # the program expands them
    for choice in HOME=user:user/.cache/huggingface/hub XDG_CACHE_HOME=xdg:xdg/huggingface/hub HF_HOME=home:home/hub \
        HUGGINGFACE_HUB_CACHE=old:old HF_HUB_CACHE=new:new 'HF_HUB_CACHE=~/sub:user/sub' \
        'HF_HUB_CACHE=$HOME/sub:user/sub' 'HF_HUB_CACHE=${HOME}/sub:user/sub'; do
        export "${choice%:*}"
        run 0 driver all gpt2
        same "$(cat out err)" "${choice#*:}/$inside"
    done
}

# ---- The cache ----

test_a_download_has_the_layout_of_huggingface_hub() {
    serve
    publish README.md unread
    publish pytorch_model.bin unread
    publish chat_template.jinja </dev/null
    fetch small org/tiny
    same "$(cat out err)" $snapshot
    same "$(names_in $snapshot)" "chat_template.jinja config.json tokenizer.json"
    same "$(readlink $snapshot/config.json)" "../../blobs/$(etag_of $snapshot/config.json)"
    same "$(cat $model/refs/main && echo .)" $first.
    run 0 test -f $model/.no_exist/$first/vocab.json

    fetch all org/tiny
    same "$(cat out err)" $snapshot
    same "$(grep sent requests)" "sent $weights from 0"
    same "$(readlink $snapshot/$weights)" "../../blobs/$weights_etag"
    same "$(stat -c %a "cache/.locks/models--org--tiny/$weights_etag.lock")" 664
    has_weights

    # All that is left to ask is where the branch is, and for a commit there is nothing.
    fetch all org/tiny
    same "$(grep -v 'HEAD .*/main/config.json' requests)" ""
    fetch all org/tiny@$first
    same "$(cat requests out)" $snapshot
}

test_shards_and_adapters_are_downloaded() {
    serve
    commit org/sharded $first
    publish config.json '{}'
    publish $weights.index.json '{"weight_map": {"a": "1.safetensors", "b": "2.safetensors", "c": "1.safetensors"}}'
    for shard in 1 2 unlisted; do publish $shard.safetensors $shard; done
    fetch all org/sharded
    folder=$(cat out)
    same "$(names_in "$folder")" "1.safetensors 2.safetensors config.json $weights.index.json"
    # A link whose blob is gone does not count.
    rm "$(readlink -f "$folder/2.safetensors")"
    fetch_fails HF_HUB_OFFLINE=1 all org/sharded
    has err "lacks some of the model's files"
    fetch all org/sharded
    same "$(grep sent requests)" "sent 2.safetensors from 0"

    commit lora $first
    publish adapter_config.json '{}'
    publish adapter_model.safetensors low-rank
    fetch all lora
    same "$(names_in cache/models--lora/snapshots/$first)" "adapter_config.json adapter_model.safetensors"
    fetch HF_HUB_OFFLINE=1 all lora
}

test_a_server_without_redirects_and_error_codes_will_do() {
    serve
    touch hub/plain
    fetch HF_ENDPOINT="$hub/" all org/tiny
    has_weights
    run 1 test -e $model/.no_exist
    commit org/tokenizer $first
    publish tokenizer.json '{}'
    fetch small org/tokenizer
    for name in org/absent org/absent@$first; do
        fetch_fails all "$name"
        has err "no such folder here, and no such model on the Hub"
    done
}

test_revisions_and_renamed_models_are_followed() {
    serve
    ln -s $first hub/org/tiny/refs%2Fpr%2F1
    commit org/tiny $second
    cp hub/org/tiny/$first/$weights* "$published"
    publish config.json '{"newer": true}'
    fetch all org/tiny@refs/pr/1 all org/tiny
    same "$(xargs <out)" "$snapshot $model/snapshots/$second"
    same "$(cat $model/refs/refs/pr/1 $model/refs/main)" $first$second
    same "$(offsets)" 0 # The two commits share the blob.

    mkdir hub/old
    echo org/tiny >hub/old/renamed
    fetch HF_TOKEN=hf_secret all old
    same "$(cat out)" cache/models--old/snapshots/$second
    has requests "hub GET /org/tiny/resolve/$second/$weights token=hf_secret"
}

test_a_process_asks_once_and_keeps_its_commit() {
    serve
    commit org/tiny $second
    publish config.json '{"newer": true}'
    ln -sfn $first hub/org/tiny/main
    fetch small org/tiny run "ln -sfn $second hub/org/tiny/main && : >requests" all org/tiny \
        run "mv requests for_weights && : >requests" all org/tiny@main small org/tiny
    same "$(uniq out)" $snapshot
    same "$(grep -v $weights for_weights)$(cat requests)" ""
    has_weights

    rm -r cache
    fetch threads org/tiny@$first
    same "$(uniq -c out | xargs) $(offsets)" "4 $snapshot 0"
}

test_offline_the_cache_serves_alone() {
    serve
    fetch_fails HF_HUB_OFFLINE=1 small org/tiny
    has err "no such folder here and no such model in the cache" HF_HUB_OFFLINE
    fetch HF_HUB_OFFLINE=0 small org/tiny
    fetch_fails HF_HUB_OFFLINE=1 all org/tiny
    has err "lacks some of the model's files"
    fetch all org/tiny
    for setting in HF_HUB_OFFLINE=1 HF_HUB_OFFLINE=on HF_HUB_OFFLINE=Yes HF_HUB_OFFLINE=TRUE TRANSFORMERS_OFFLINE=1; do
        fetch $setting all org/tiny
        same "$(cat requests out err)" $snapshot
    done
    printf ../snapshots/%s $first >$model/refs/main
    fetch_fails HF_HUB_OFFLINE=1 all org/tiny
}

test_the_cache_stands_in_for_a_hub_that_is_down() {
    serve
    fetch_fails HF_ENDPOINT="$refusing" all org/tiny
    has err "no such folder here, and the Hub cannot be reached"
    same "$(grep notice err)" ""
    fetch all org/tiny
    fetch HF_ENDPOINT="$refusing" all org/tiny
    same "$(cat out)" $snapshot
    has err "notice: org/tiny: using commit 1111111 from the cache" "cannot be reached"
    fetch HF_ENDPOINT="$refusing" RANK=1 WORLD_SIZE=2 all org/tiny
    same "$(cat out err)" $snapshot
    plant HEAD-config.json 503
    fetch all org/tiny
    has err "from the cache" "HTTP status 503"

    # A newer commit that fails to arrive is an error, and leaves the older one in use.
    commit org/tiny $second
    publish config.json '{"newer": true}'
    publish $weights newer
    plant body-$weights corrupt
    fetch_fails all org/tiny
    fetch HF_HUB_OFFLINE=1 all org/tiny
    same "$(cat out)" $snapshot
}

# ---- Broken downloads ----

test_a_broken_download_is_resumed() {
    serve
    # It may break any number of times, while each try gets further.
    plant body-$weights "cut 1000" "cut 1000" "short 1000" "cut 0" "cut 1000" "cut 1000" "cut 1000"
    plant body-config.json "cut 5"
    fetch all org/tiny
    same "$(offsets), $(offsets config.json)" "0 1000 2000 3000 3000 4000 5000 6000, 0 5"
    has_weights

    rm -r cache
    plant body-$weights "cut 7000" "cut 0" "cut 0" "cut 0" "cut 0"
    fetch_fails all org/tiny
    has err "cannot download $weights"
    run 1 test -e "$blob" -o -e $model/refs/main
    fetch all org/tiny
    same "$(offsets)" 7000
    has_weights

    leave_incomplete 108894
    fetch all org/tiny
    same "$(offsets)" ""
    has_weights
}

test_a_server_may_ignore_or_mistake_the_range() {
    serve
    leave_incomplete 5000
    plant body-$weights ignore-range
    fetch all org/tiny
    same "$(offsets)$(cat err)" 0
    has_weights

    leave_incomplete 5000
    plant body-$weights wrong-range
    fetch all org/tiny
    same "$(offsets)" "2500 0"
    has_weights

    leave_incomplete 5000
    plant GET-$weights 416
    fetch all org/tiny
    same "$(offsets)" 0
    has_weights
}

test_a_file_of_unknown_size_is_verified_too() {
    serve
    sizeless="302|X-Repo-Commit: $first|X-Linked-Etag: W/\"$weights_etag\"|Location: $other_host/"
    plant HEAD-$weights "$sizeless" "$sizeless"
    plant body-$weights "cut 1000"
    fetch all org/tiny
    same "$(offsets)" "0 1000"
    has_weights
    leave_incomplete 108894
    fetch all org/tiny
    same "$(offsets)" ""
    has_weights
}

test_a_damaged_download_never_gets_its_name() {
    serve
    for fault in config.json:corrupt $weights:corrupt $weights:long; do
        file=${fault%:*}
        plant "body-$file" "${fault#*:}"
        fetch_fails all org/tiny
        has err "the download of $file is damaged"
        same "$(find cache -name "$file" -o -name "$(etag_of "$published/$file")" -o -name '*.incomplete')" ""
    done

    # A resumed download starts again, but only once.
    for size in 5000 200000; do
        head -c $size /dev/zero >"$blob.incomplete"
        plant body-$weights corrupt corrupt
        fetch_fails all org/tiny
        same "$(grep -c "$weights from 0" requests)" 1
    done
    rm faults/*
    head -c 5000 /dev/zero >"$blob.incomplete"
    fetch all org/tiny
    has err "resumed download of $weights is damaged"
    same "$(offsets)" "5000 0"
    has_weights
}

test_a_busy_server_is_asked_again_a_few_times() {
    serve
    plant HEAD-config.json 500 "429|Retry-After: 7" "429|Retry-After: 86400"
    plant GET-$weights 502 503 504 408
    fetch all org/tiny
    same "$(sed 's/.* again in \([0-9]*\) s.*/\1/' err | xargs)" "1 7 60 1 2 4 8"
    has_weights

    rm -r cache
    plant HEAD-config.json 500 500 500 500 500
    fetch_fails all org/tiny
    has err "cannot be reached (HTTP status 500)"
    plant GET-$weights 400
    fetch_fails all org/tiny
    same "$(cat err)" "error: org/tiny: cannot download $weights (HTTP status 400)"
}

test_a_stalled_download_times_out_and_is_resumed() {
    serve
    fetch small org/tiny
    plant body-$weights "stall 3000"
    fetch HF_HUB_DOWNLOAD_TIMEOUT=0.9 all org/tiny
    has err "timed out after 0.9 s of silence"
    same "$(offsets | cut -d ' ' -f 1-2)" "0 3000"
    has_weights
}

test_a_long_download_shows_its_progress() {
    serve
    fetch small org/tiny
    export FAULT=fast-clock HF_HUB_DOWNLOAD_TIMEOUT=1000
    plant body-$weights "cut 54447"
    fetch RANK=1 WORLD_SIZE=2 all org/tiny
    has err "downloading $weights of org/tiny: 50% of 0.1 MB"
    same "$(grep -v '^downloading .* MB/s$' err)" ""

    script -qec true /dev/null >/dev/null 2>&1 </dev/null || skip "install util-linux's script"
    rm "$blob"
    run 0 script -qec "'$build/hub_driver' all org/tiny" /dev/null </dev/null
    has out "$(printf '\r')downloading $weights: 100% of 0.1 MB"
    same "$(awk 'END { print NR }' out)" 2 # the redrawn line, and the folder
}

# ---- The token ----

test_the_token_is_found_where_huggingface_hub_has_it() {
    serve
    echo hf_secret >hub/org/tiny/token
    fetch_fails small org/tiny
    has err "the model is gated; accept its licence on the Hub and set HF_TOKEN"
    mkdir home
    echo hf_wrong >home/token
    fetch_fails small org/tiny
    has err "the model is gated" "a token that may read it"

    printf ' hf_secret\r\n' >elsewhere
    for setting in HF_TOKEN=hf_secret HUGGING_FACE_HUB_TOKEN=hf_secret HF_TOKEN_PATH=elsewhere; do
        fetch $setting small org/tiny
        same "$(cat err)" ""
    done
    mv elsewhere home/token
    fetch HF_TOKEN= all org/tiny
    has_weights
    fetch HF_HUB_DISABLE_IMPLICIT_TOKEN=1 small org/tiny
    same "$(grep secret requests)" ""
}

test_the_token_stays_with_the_hub() {
    serve
    export HF_TOKEN=hf_secret
    path=/org/tiny/resolve/$first
    plant HEAD-tokenizer.json "307|Location: $other_host$path/tokenizer.json"
    plant GET-tokenizer.json "302|Location: $other_port$path/tokenizer.json"
    plant GET-config.json "302|Location: $other_port$path/config.json" "302|Location: $hub/org/tiny/contents/main/config.json"
    fetch all org/tiny
    has requests "hub GET $path/$weights token=hf_secret" "other-host HEAD" "other-host GET" "other-port GET"
    same "$(grep '^other.*secret' requests)" ""
    # It does not come back either.
    same "$(grep 'GET /org/tiny/contents/main' requests)" "hub GET /org/tiny/contents/main/config.json token="
    run 1 grep -r secret cache

    rm -r cache
    plant HEAD-config.json "400|X-Error-Message: not hf_secret$(printf '\033')[2J"
    fetch_fails all org/tiny
    has err "HTTP status 400: not [token]?[2J"
    plant HEAD-config.json "401|X-Error-Message: Invalid credentials in Authorization header"
    fetch_fails all org/tiny
    has err "does not accept the token"
}

# ---- A hostile server ----

test_only_http_is_followed_and_not_for_ever() {
    serve
    plant GET-config.json "302|Location: file://$PWD/$published/config.json"
    fetch_fails small org/tiny
    has err "neither http nor https"
    fetch_fails HF_ENDPOINT="file://$PWD/hub" small org/tiny
    has err "HF_ENDPOINT is not an http or https URL"
    echo org/tiny >hub/org/tiny/renamed
    fetch_fails small org/tiny
    has err "redirects too many times"
}

test_a_commit_or_an_etag_cannot_leave_the_cache() {
    serve
    # The second has the length of a hash.
    for hostile in ../../../escaped ../../../escaped111111111111111111111111 "$PWD/escaped" $first/.. ""; do
        plant HEAD-config.json "200|X-Repo-Commit: $hostile|ETag: $first"
        fetch_fails all org/tiny
        has err "commit is not a hash"
        plant HEAD-config.json "404|X-Error-Code: EntryNotFound|X-Repo-Commit: $hostile"
        fetch_fails all org/tiny
        has err "commit is not a hash"
        plant HEAD-config.json "200|X-Repo-Commit: $first|ETag: \"$hostile\""
        fetch_fails all org/tiny
        has err "ETag is not a hash"
    done
    same "$(find . -name '*escaped*' -o -name cache)" ""

    plant HEAD-config.json "200|ETag: $first"
    fetch_fails all org/tiny
    has err "no X-Repo-Commit"
    plant HEAD-$weights "200|X-Repo-Commit: $second|ETag: $weights_etag"
    fetch_fails all org/tiny
    has err "from commit $second, and not from $first"
}

test_a_shard_cannot_leave_the_cache() {
    serve
    rm "$published/$weights"
    for shard in ../../../../escaped "$PWD/escaped" .. 'a\\b' 'a\u0000/b' 'a?b' '\u001b[2J' ""; do
        publish $weights.index.json "{\"weight_map\": {\"a\": \"$shard\"}}"
        rm -f $snapshot/$weights.index.json
        fetch_fails all org/tiny
        has err "a shard is not a plain file name"
    done
    same "$(find . -name '*escaped*')" ""
    for case in '{"a": 1}:not a string' '{}:lists no shards' '{:is not valid' '{"a": "absent"}:lists absent, which is not'; do
        publish $weights.index.json "{\"weight_map\": ${case%:*}}"
        rm $snapshot/$weights.index.json
        fetch_fails all org/tiny
        has err "${case##*:}"
    done
}

# ---- Many processes ----

test_processes_wait_for_the_lock_and_download_once() {
    serve
    command -v flock >/dev/null || skip "install flock (util-linux)"
    lock=cache/.locks/models--org--tiny/$weights_etag.lock
    mkdir -p "${lock%/*}"
    exec 9>"$lock"
    flock 9
    for rank in 0 1 2 3; do
        driver RANK=$rank WORLD_SIZE=4 all org/tiny >out$rank 2>err$rank &
        set -- "$@" $!
    done
    for _ in $(seq 400); do
        if [ -s err0 ] && [ "$(grep -c "HEAD .*/$weights" requests)" -eq 4 ]; then break; fi
        sleep 0.05
    done
    same "$(offsets)" ""
    flock --unlock 9
    for process; do wait "$process" || fail "a rank failed" "$(cat err?)"; done
    same "$(sort -u out?)" $snapshot
    same "$(grep sent requests | sort | xargs)" "sent config.json from 0 sent $weights from 0 sent tokenizer.json from 0"
    same "$(cat err?)" "notice: org/tiny: waiting for another process, which is downloading it"
    has_weights
}

test_a_file_system_may_lack_links_or_locks() {
    serve
    fetch FAULT=no-links all org/tiny
    same "$(find cache -type l -o -path '*/blobs/*')" ""
    has_weights
    fetch all org/tiny
    same "$(grep sent requests)" ""

    rm -r cache
    plant GET-$weights 400
    fetch_fails FAULT=no-locks all org/tiny
    fetch FAULT=no-locks all org/tiny
    same "$(find cache -name '*.lock')" ""
    has_weights
}

# ---- Errors ----

test_a_missing_model_or_missing_weights_are_explained() {
    serve
    for name in runs/tuned my-gpt; do
        for token in "" hf_secret; do
            fetch_fails HF_TOKEN=$token all $name
            has err "error: $name: there is no such folder here, and no such model on the Hub" "private or gated" HF_TOKEN
        done
    done
    fetch_fails all org/tiny@absent
    has err 'no branch, tag or commit "absent"'
    run 1 test -e cache
    plant HEAD-$weights 403
    fetch_fails all org/tiny
    has err "the Hub refuses $weights" licence HF_TOKEN

    rm "$published/$weights"
    fetch_fails all org/tiny
    has err "has no weights"
    publish pytorch_model.bin pickle
    fetch_fails all org/tiny
    has err "pytorch_model.bin, not in safetensors"
    same "$(grep sent requests)" ""

    commit org/other $first
    fetch_fails small org/other
    has err "neither config.json nor a tokenizer"
    commit org/other $second
    publish tokenizer.json '{}'
    fetch_fails all org/other
    has err "has no config.json"
}

test_a_full_disk_keeps_what_has_arrived() {
    serve
    fetch small org/tiny
    fetch_fails FAULT=full-disk all org/tiny
    has err "cannot store $weights in the cache cache: No space left on device; make room"
    fetch all org/tiny
    same "$(offsets)" 50000
    has_weights
}

# read_only STATUS ACTION NAME: calls the driver as a user who cannot write to the cache.
read_only() {
    wanted_status=$1
    shift
    chmod -R a+rX,a-w cache
    outcome=0
    $as_user ./hub_driver "$@" >out 2>err || outcome=$?
    chmod -R u+w cache
    same "$outcome" "$wanted_status"
}

test_a_read_only_cache_serves_what_it_has() {
    serve
    as_user=
    if [ "$(id -u)" -eq 0 ]; then
        command -v setpriv >/dev/null || skip "install setpriv (util-linux)"
        as_user="setpriv --reuid 65534 --regid 65534 --clear-groups"
    fi
    cp "$build/hub_driver" .
    chmod 755 . hub_driver
    fetch small org/tiny
    read_only 1 all org/tiny
    has err "error: org/tiny: cannot store $weights in the cache cache: Permission denied; set HF_HUB_CACHE"
    fetch all org/tiny
    rm -r $model/.no_exist cache/.locks
    read_only 0 all org/tiny
    same "$(cat out err)" $snapshot

    commit org/tiny $second
    publish config.json '{"newer": true}'
    read_only 0 all org/tiny
    same "$(cat out)" $snapshot
    has err "using commit 1111111 from the cache" "Permission denied"
}
