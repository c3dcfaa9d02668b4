from reelwright.ui.markup import join, picture, tag


def test_text_is_escaped_once_in_content_and_attributes():
    text = '<b>"{0}" & more'
    escaped = "&lt;b&gt;&#34;{0}&#34; &amp; more"
    inner = tag("p.one.two", text, None, data_id=text)
    assert tag("div", inner) == f'<div><p data-id="{escaped}" class="one two">{escaped}</p></div>'
    assert join([picture("AA==", text), text]) == f'<img src="data:image/jpeg;base64,AA==" alt="{escaped}">{escaped}'
