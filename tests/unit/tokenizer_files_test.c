#include "base/file.h"
#include "text/tokenizer.h"
#include "unit/check.h"

#include <stdlib.h>
#include <string.h>

/* JSON is written here with ' for ". */
#define VOCAB "{'a':0,'b':1,'\u0120':2,'ab':3,'\u0120ab':4,'<|endoftext|>':5}"
#define BYTE_LEVEL "{'type':'ByteLevel','add_prefix_space':false}"
#define MERGES "['a b','\u0120 ab']"
static const char tiny[] = "{'truncation':null,'padding':null,'normalizer':null,'pre_tokenizer':" BYTE_LEVEL ","
                           "'post_processor':null,'decoder':null,'added_tokens':[{'id':6,'content':'</s>'}],"
                           "'model':{'type':'BPE','vocab':" VOCAB ",'merges':" MERGES "}}";

/* Writes `text` with its first `old` replaced. */
static const char *write_changed(const char *name, const char *text, const char *old, const char *new) {
    static char changed[20000];
    const char *at = strstr(text, old);
    if (!CHECKF(at, "no %s", old)) return "";
    snprintf(changed, sizeof changed, "%.*s%s%s", (int)(at - text), text, new, at + strlen(old));
    for (char *c = changed; text[1] == '\'' && *c; c++)
        if (*c == '\'') *c = '"';
    return test_text(name, changed);
}

static const char *write_json(const char *name, const char *text) { return write_changed(name, text, "", ""); }

static tk_tokenizer *load_changed(tk_context *tk, const char *old, const char *new) {
    return tk_tokenizer_load(tk, write_changed("changed.json", tiny, old, new));
}

static bool encodes(tk_tokenizer *tokenizer, const char *text, const char *want) {
    const tk_tokens tokens = tk_encode(tokenizer, text, (int64_t)strlen(text));
    char got[200] = "";
    for (int64_t i = 0; i < tokens.count; i++) sprintf(got + strlen(got), i ? " %d" : "%d", tokens.ids[i]);
    return CHECKF(strcmp(got, want) == 0, "\"%s\" gives %s, not %s", text, got, want);
}

static tk_context *open_small(void) { return tk_open((tk_context_desc){.threads = 1}); }

TEST(merges_as_strings_and_as_pairs_are_the_same) {
    tk_context *tk = open_small();
    tk_tokenizer *strings = load_changed(tk, "", ""),
                 *pairs = load_changed(tk, MERGES, "[['a','b'], ['\\u0120','ab']]");
    encodes(strings, "ab ab ba</s>", "3 4 2 1 0 6");
    encodes(pairs, "ab ab ba</s>", "3 4 2 1 0 6");
    CHECK(tk_tokenizer_info_of(strings).fingerprint == tk_tokenizer_info_of(pairs).fingerprint);
    CHECK(tk_close(tk) == 0);
}

/* The ids are those of `tokenizers` 0.23. */
TEST(a_token_with_lstrip_gives_no_id_inside_white_space_that_is_taken) {
    tk_context *tk = open_small();
    encodes(load_changed(tk, "'</s>'", "'\\n','lstrip':true,'rstrip':true"), "a\n\nb\n", "0 6 1 6");
    encodes(load_changed(tk, "'</s>'", "'</s>','rstrip':true},{'id':7,'content':'\\n','lstrip':true"), "</s>\nb\n\n",
            "6 1 7 7");
    encodes(load_changed(tk, "'</s>'", "'</s>','rstrip':true},{'id':7,'content':'\\n'"), "</s>\nb", "6 7 1");
    CHECK(tk_close(tk) == 0);
}

TEST(the_fingerprint_changes_with_all_that_decides_ids) {
    const char *const changes[][2] = {
        {"", ""},
        {MERGES, "['\u0120 ab','a b']"},
        {"'a':0,'b':1", "'a':1,'b':0"},
        {"'normalizer':null", "'normalizer':{'type':'NFC'}"},
        {"space':false", "space':true"},
        {"'</s>'", "'</s>','lstrip':true"},
        {"'</s>'", "'<eos>'"},
        {"'BPE'", "'BPE','ignore_merges':true"},
        {"'BPE'", "'BPE','unk_token':'a'"},
        {"space':false", "space':false,'use_regex':false"},
        {BYTE_LEVEL, "null"},
        {BYTE_LEVEL, "{'type':'Metaspace','replacement':'_'}"},
        {BYTE_LEVEL, "{'type':'Metaspace','replacement':'-'}"},
        {BYTE_LEVEL, "{'type':'Metaspace','replacement':'-','prepend_scheme':'never'}"},
        {BYTE_LEVEL, "{'type':'Split','pattern':{'Regex':'a+'},'behavior':'Removed'}"},
        {BYTE_LEVEL, "{'type':'Split','pattern':{'Regex':'b+'},'behavior':'Removed'}"},
        {BYTE_LEVEL, "{'type':'Split','pattern':{'String':'a+'},'behavior':'Removed'}"},
        {BYTE_LEVEL, "{'type':'Split','pattern':{'Regex':'a+'},'behavior':'Isolated'}"},
        {BYTE_LEVEL, "{'type':'Split','pattern':{'Regex':'a+'},'behavior':'Removed','invert':true}"},
        {BYTE_LEVEL,
         "{'type':'Sequence','pretokenizers':[{'type':'Digits','individual_digits':true}," BYTE_LEVEL "]}"}};
    tk_context *tk = open_small();
    uint64_t seen[TKI_COUNT(changes)];
    for (int i = 0; i < TKI_COUNT(changes); i++) {
        seen[i] = tk_tokenizer_info_of(load_changed(tk, changes[i][0], changes[i][1])).fingerprint;
        for (int k = 0; k < i; k++) CHECKF(seen[k] != seen[i], "%d and %d", k, i);
    }
    CHECK(tk_close(tk) == 0);
}

TEST(saved_truncation_and_padding_are_ignored) {
    tk_context *tk = open_small();
    const uint64_t plain = tk_tokenizer_info_of(load_changed(tk, "'BPE'", "'BPE'")).fingerprint;
    tk_tokenizer *saved =
        load_changed(tk, "'truncation':null,'padding':null", "'truncation':{'max_length':1},'padding':{'pad_id':0}");
    CHECK(tk_tokenizer_info_of(saved).fingerprint == plain && tk_close(tk) == 0);
}

TEST(what_is_not_implemented_or_wrong_is_named) {
    const char *const cases[][3] = {
        {"'normalizer':null", "'normalizer':{'type':'NFKC'}", "normalizer \"NFKC\" is not implemented"},
        {"'normalizer':null", "'normalizer':{'type':'Sequence','normalizers':[{'type':'NFC'},{'type':'Lowercase'}]}",
         "\"Lowercase\""},
        {"'normalizer':null", "'normalizer':{'type':'Replace','pattern':{'Regex':' +'}}", "Regex \" +\""},
        {"'normalizer':null", "'normalizer':{}", "\"type\" is missing"},
        {"'normalizer':null", "'normalizer':3", "expected an object"},
        {BYTE_LEVEL, "{'type':'UnicodeScripts'}", "pre-tokenizer \"UnicodeScripts\" is not implemented"},
        {BYTE_LEVEL, "{'type':'Sequence','pretokenizers':[" BYTE_LEVEL "," BYTE_LEVEL "]}", "a second ByteLevel"},
        {BYTE_LEVEL, "{'type':'Sequence','pretokenizers':[" BYTE_LEVEL ",{'type':'Metaspace','replacement':'_'}]}",
         "Metaspace after ByteLevel"},
        {BYTE_LEVEL,
         "{'type':'Sequence','pretokenizers':[{'type':'Metaspace','replacement':'_'},"
         "{'type':'Metaspace','replacement':'-','prepend_scheme':'first'}]}",
         "prepend_scheme \"first\" is not implemented"},
        {BYTE_LEVEL, "{'type':'Split','pattern':{'Regex':'x+'}}", "\"behavior\" is missing"},
        {BYTE_LEVEL, "{'type':'Split','pattern':{},'behavior':'Removed'}", "\"Regex\" is missing"},
        {BYTE_LEVEL, "{'type':'Split','pattern':{'Regex':'x^'},'behavior':'Removed'}", "at byte 1 of the pattern"},
        {BYTE_LEVEL, "{'type':'Punctuation','behavior':'Doubled'}", "behavior \"Doubled\" is not implemented"},
        {BYTE_LEVEL, "{'type':'Metaspace','replacement':'__'}", "expected one character, not \"__\""},
        {BYTE_LEVEL, "{'type':'CharDelimiterSplit','delimiter':''}", "expected one character"},
        {"'decoder':null", "'decoder':{'type':'WordPiece'}", "decoder \"WordPiece\""},
        {"'post_processor':null", "'post_processor':{'type':'BertProcessing'}", "\"BertProcessing\""},
        {"'post_processor':null", "'post_processor':{'type':'RobertaProcessing','cls':['x',9]}", "the id 9"},
        {"'BPE'", "'Unigram'", "model \"Unigram\" is not implemented"},
        {"'BPE'", "'BPE','dropout':0.1", "dropout 0.1 is not"},
        {"'BPE'", "'BPE','end_of_word_suffix':'</w>'", "end_of_word_suffix \"</w>\""},
        {"'BPE'", "'BPE','continuing_subword_prefix':'##'", "continuing_subword_prefix"},
        {"'BPE'", "'BPE','byte_fallback':true", "byte_fallback together with ByteLevel"},
        {"'BPE'", "'BPE','unk_token':'?'", "unk_token \"?\""},
        {"'model'", "'other'", "not a tokenizer.json"},
        {VOCAB, "{}", "vocabulary is empty"},
        {"'b':1", "'b':0", "\"a\" and \"b\" both have the id 0"},
        {"'b':1", "'a':1", "\"a\" is there twice"},
        {"'b':1", "'b':-1", "the id -1"},
        {"'b':1", "'b':4000000000", "the id 4000000000"},
        {"'a b'", "'a c'", "has \"c\", which is not a token"},
        {"'a b'", "'b a'", "makes \"ba\""},
        {"'a b'", "'ab'", "two tokens with a space"},
        {"'a b'", "['a']", "a pair of tokens"},
        {"'a b'", "['a','b','a']", "a pair of tokens"},
        {"'id':6", "'id':8", "has the id 8, but the tokens before it make it 6"},
        {"'</s>'", "''", "added token is empty"},
    };
    tk_context *tk = open_small();
    for (int i = 0; i < TKI_COUNT(cases); i++) {
        CHECK(!load_changed(tk, cases[i][0], cases[i][1]));
        CHECK_ERROR(tk, "changed.json, line 1, column", cases[i][2]);
    }
    tk_close(tk);
}

TEST(a_vocabulary_may_hold_any_character) {
    tk_context *tk = open_small();
    tk_tokenizer *tokenizer = tk_tokenizer_load(
        tk, write_json("any.json", "{'model':{'vocab':{'\\u0000':0,' ':1,'\\u0000 ':2,'\\r':3,'?':4,'\u2581':5},"
                                   "'merges':[['\\u0000',' ']],'unk_token':'?','fuse_unk':true}}"));
    const tk_tokens tokens = tk_encode(tokenizer, "\0\0 \r\xC0\x80x\u2581", 10);
    CHECK(tokens.count == 5 && memcmp(tokens.ids, (int32_t[]){0, 2, 3, 4, 5}, 5 * sizeof(int32_t)) == 0);
    const tk_bytes text = tk_decode(tokenizer, tokens.ids, tokens.count);
    CHECK(text.count == 8 && memcmp(text.bytes, "\0\0 \r?\u2581", 8) == 0);
    CHECK(tk_close(tk) == 0);
}

/* With no unk_token the x is dropped, so that its neighbours merge. */
TEST(a_text_is_not_cut_beside_a_character_that_is_dropped) {
    tk_context *tk = open_small();
    tk_tokenizer *tokenizer = load_changed(tk, BYTE_LEVEL, "null");
    CHECK(tk_encode_piece(tokenizer, "axxxxxxxxxxxx", 13, false).count == 0);
    const tk_tokens tokens = tk_encode_piece(tokenizer, "b", 1, true);
    CHECK(tokens.count == 1 && tokens.ids[0] == 3);
    CHECK(tk_close(tk) == 0);
}

/* Each two neighbours of the alphabet merge, the last two first, so the end of a word decides its pairs far back. */
TEST(a_merge_reaches_back_through_a_long_word) {
    tk_context *tk = open_small();
    char vocab[1000] = "{'z':25", merges[200] = "", word[600];
    for (int i = 24; i >= 0; i--) {
        sprintf(vocab + strlen(vocab), ",'%c':%d,'%c%c':%d%s", 'a' + i, i, 'a' + i, 'b' + i, 26 + i, i ? "" : "}");
        sprintf(merges + strlen(merges), "%c %c\n", 'a' + i, 'b' + i);
    }
    test_text("merges.txt", merges);
    tk_tokenizer *tokenizer = tk_tokenizer_load(tk, write_json("vocab.json", vocab));
    for (int before = 0; before < 550 && tokenizer; before++) {
        memset(word, 'z', (size_t)before);
        for (int i = 0; i < 26; i++) word[before + i] = (char)('a' + i);
        const tk_tokens tokens = tk_encode(tokenizer, word, before + 26);
        bool right = tokens.count == before + 13;
        for (int i = 0; right && i < 13; i++) right = tokens.ids[before + i] == 26 + 2 * i;
        if (!CHECKF(right, "after %d letters", before)) break;
    }
    CHECK(tk_close(tk) == 0);
}

TEST(a_text_is_not_cut_where_nfc_will_make_an_added_token) {
    tk_context *tk = open_small();
    tk_tokenizer *tokenizer = tk_tokenizer_load(
        tk, write_json("nfc.json",
                       "{'normalizer':{'type':'NFC'},'pre_tokenizer':" BYTE_LEVEL ","
                       "'added_tokens':[{'id':6,'content':'b\u2260'}],'model':{'vocab':" VOCAB ",'merges':[]}}"));
    CHECK(tk_encode_piece(tokenizer, "b=\u0338aaaaaa", 10, false).count == 0);
    CHECK(tk_encode_piece(tokenizer, NULL, 0, true).count == 7);
    CHECK(tk_close(tk) == 0);
}

TEST(a_damaged_file_loads_or_is_named) {
    tk_context *tk = open_small();
    for (size_t at = 0; at < sizeof tiny - 1; at++) {
        for (const char *other = "'0x "; *other; other++) {
            char damaged[sizeof tiny];
            memcpy(damaged, tiny, sizeof tiny);
            damaged[at] = (char)(*other == ' ' ? '\0' : *other);
            tk_tokenizer *tokenizer = tk_tokenizer_load(tk, write_json("damaged.json", at > 1 ? damaged : "{'"));
            const tk_tokens tokens = tk_encode(tokenizer, "ab ab</s>x", 10);
            tk_decode(tokenizer, tokens.ids, tokens.count);
            if (!tk_ok(tk)) CHECK_ERROR(tk, "damaged.json");
            tk_tokenizer_free(tokenizer);
        }
    }
    tk_close(tk);
}

TEST(vocab_and_merges_load_as_gpt2) {
    tk_context *tk = open_small();
    write_json("old/vocab.json", VOCAB);
    tk_tokenizer_load(tk, test_path("old"));
    CHECK_ERROR(tk, "old/merges.txt: cannot open");
    test_text("old/merges.txt", "");
    tk_tokenizer_load(tk, test_path("old"));
    CHECK_ERROR(tk, "merges.txt: is empty");
    test_text("old/merges.txt", "#version: 0.2\na b\nb b\n");
    tk_tokenizer_load(tk, test_path("old"));
    CHECK_ERROR(tk, "merges.txt, line 3", "\"bb\"");
    test_text("old/merges.txt", "\xEF\xBB\xBF#version: 0.2\r\na b \r\n \r\n\u0120 ab");
    tk_tokenizer *tokenizer = tk_tokenizer_load(tk, test_path("old/vocab.json"));
    encodes(tokenizer, "ab ab<|endoftext|>", "3 4 5");
    tk_tokenizer_info info = tk_tokenizer_info_of(tokenizer);
    CHECK(info.vocab == 6 && info.begin_token == 5 && info.end_token == 5 && !info.adds_begin);

    write_json("old/added_tokens.json", "{'<y>':7,'<x>':6}");
    write_json("old/tokenizer_config.json", "{'add_prefix_space':true,'add_bos_token':true,'bos_token':'<x>'}");
    tokenizer = tk_tokenizer_load(tk, test_path("old"));
    encodes(tokenizer, "ab<y>ab", "4 7 4");
    info = tk_tokenizer_info_of(tokenizer);
    CHECK(info.vocab == 8 && info.begin_token == 6 && info.adds_begin);
    CHECK_OK(tk);
    write_json("old/added_tokens.json", "{'<y>':9,'<x>':6}");
    tk_tokenizer_load(tk, test_path("old"));
    CHECK_ERROR(tk, "added_tokens.json", "\"<y>\" has the id 9");
    write_json("old/tokenizer_config.json", "{'tokenizer_class':'Qwen2Tokenizer'}");
    tk_tokenizer_load(tk, test_path("old"));
    CHECK_ERROR(tk, "tokenizer_config.json", "\"Qwen2Tokenizer\" is not implemented");
    tk_close(tk);
}

TEST(a_folder_names_its_special_tokens) {
    tk_context *tk = open_small();
    const char *folder = test_path("model");
    test_text("model/config.json", "{}");
    tk_tokenizer_load(tk, folder);
    CHECK_ERROR(tk, "model: has neither tokenizer.json nor");
    test_text("model/tokenizer.model", "\n\x0E\n\x05<unk>\x15");
    tk_tokenizer_load(tk, folder);
    CHECK_ERROR(tk, "tokenizer.model: SentencePiece", "save_pretrained");

    write_json("model/tokenizer.json", tiny);
    tk_tokenizer_info info = tk_tokenizer_info_of(tk_tokenizer_load(tk, folder));
    CHECK(info.vocab == 7 && info.begin_token == -1 && info.end_token == 6);
    write_json("model/special_tokens_map.json", "{'bos_token':{'content':'</s>'},'eos_token':'<|endoftext|>'}");
    tk_tokenizer *tokenizer = tk_tokenizer_load(tk, folder);
    info = tk_tokenizer_info_of(tokenizer);
    CHECK(info.begin_token == 6 && info.end_token == 5);
    encodes(tokenizer, "a<|endoftext|>", "0 5");
    write_json("model/tokenizer_config.json",
               "{'bos_token':null,'eos_token':'<e>','pad_token':'<p>','add_bos_token':true,"
               "'added_tokens_decoder':{'7':{'content':'<e>','rstrip':true}}}");
    tokenizer = tk_tokenizer_load(tk, test_path("model/tokenizer.json"));
    info = tk_tokenizer_info_of(tokenizer);
    CHECK(info.vocab == 9 && info.begin_token == -1 && info.end_token == 7 && !info.adds_begin);
    encodes(tokenizer, "<e> a<p>", "7 0 8");
    CHECK_OK(tk);
    write_json("model/tokenizer_config.json", "{'split_special_tokens':true}");
    tk_tokenizer_load(tk, folder);
    CHECK_ERROR(tk, "split_special_tokens true is not implemented");
    tk_close(tk);
}

static void load_both_kinds(tk_context *tk) {
    static const char *folders[2];
    if (!tk) folders[0] = test_path("new"), folders[1] = test_path("old"); /* the first run has no context */
    for (int i = 0; i < 2; i++) {
        tk_tokenizer *tokenizer = tk_tokenizer_load(tk, folders[i]);
        const tk_tokens tokens = tk_encode(tokenizer, "ab a\u0301b</s>", 12);
        tk_decode(tokenizer, tokens.ids, tokens.count);
    }
}

TEST(loading_survives_each_failed_allocation) {
    write_json("new/tokenizer.json",
               "{'normalizer':{'type':'NFC'},'pre_tokenizer':{'type':'Sequence','pretokenizers':["
               "{'type':'Split','pattern':{'Regex':'(?i:[.&&[^b]])|x$'},'behavior':'Removed'}," BYTE_LEVEL "]}"
               ",'added_tokens':[{'id':6,'content':'e\u0301'}],"
               "'post_processor':{'type':'TemplateProcessing','single':[{'SpecialToken':{'id':'x'}}],"
               "'special_tokens':{'x':{'ids':[5]}}},"
               "'model':{'unk_token':'a','vocab':" VOCAB ",'merges':[['a','b'],'\u0120 ab']}}");
    write_json("new/tokenizer_config.json", "{'eos_token':'</s>','additional_special_tokens':['<x>']}");
    write_json("old/vocab.json", VOCAB);
    write_json("old/added_tokens.json", "{'</s>':6}");
    test_text("old/merges.txt", "a b\n");
    test_each_allocation((tk_context_desc){.threads = 1}, load_both_kinds);
}
