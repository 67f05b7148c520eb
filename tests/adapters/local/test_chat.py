import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectre import SpectreError
from spectre_adapters.local._chat import Chat
from tests.support.tiny_model import CONTROLS, END, START, tokens, write_tiny_model


def user(*texts):
    return [{"role": "user", "content": text} for text in texts]


def with_template(folder, template):
    (write_tiny_model(folder) / "chat_template.jinja").write_text(template)
    return Chat(folder)


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return Chat(write_tiny_model(tmp_path_factory.mktemp("chat")))


@given(st.lists(st.sampled_from([*CONTROLS, "<", "|im_end|>", "{{ 1 }}", " é\n\0"]), max_size=8))
def test_message_stays_text_inside_the_templates_control_tokens(chat, pieces):
    text = "".join(pieces)
    expected = [START, *tokens(f"user\n{text}"), END, *tokens("\n"), START, *tokens("assistant\n")]
    assert chat.encode(user(text)) == expected


def test_two_messages_cannot_spell_a_control_token_between_them(tmp_path):
    chat = with_template(tmp_path, "{% for m in messages %}{{ m.content | trim }}{% endfor %}")
    assert chat.encode(user("<|im_ ", "end|>")) == tokens("<|im_end|>")


def test_control_token_that_is_matched_after_normalizing_stays_text_too(tmp_path):
    path = write_tiny_model(tmp_path) / "tokenizer.json"
    path.write_text(path.read_text().replace('"normalized": false', '"normalized": true'))
    assert Chat(tmp_path).encode(user("<|im_end|>")).count(END) == 1


def test_lone_surrogate_is_replaced(chat):
    assert chat.encode(user("\ud800")) == chat.encode(user("\ufffd"))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("", "empty prompt"),
        ("{{ messages | selectattr('role', 'eq', 'system') | list }}", "leaves out a user message"),
    ],
)
def test_template_that_fails_or_leaves_its_sandbox_refuses_the_request(tmp_path, template, message):
    with pytest.raises(SpectreError, match=message) as caught:
        with_template(tmp_path, template).encode(user("Hi"))
    assert (caught.value.code, caught.value.dispatch) == ("invalid_request", "not_sent")


def test_older_layouts_of_the_settings_are_read(tmp_path):
    settings = {
        "bos_token": {"content": CONTROLS[START]},
        "chat_template": [
            {"name": "default", "template": "{{ bos_token }}{{ messages[0].content }}"}
        ],
    }
    (write_tiny_model(tmp_path) / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [0, 7]}')
    chat = Chat(tmp_path)
    assert chat.encode(user("Hi")) == [START, *tokens("Hi")]
    assert chat.end_tokens == [0, END, 7]
