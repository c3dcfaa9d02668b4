import pytest

from reelwright.bench.privacy import anonymous


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ('"/home/anna/My Models/wan.gguf" is on disk', '".../wan.gguf" is on disk'),
        (r'Run "C:\Users\Anna Berg\rw\.venv\Scripts\python.exe -m pip"', 'Run ".../python.exe -m pip"'),
        (r"OSError: [WinError 126] 'C:\\Users\\ANNABE~1\\x.dll'", "OSError: [WinError 126] '.../x.dll'"),
        (r"cannot open \\nas\family\wan.gguf", "cannot open .../wan.gguf"),
        ("ImportError: /mnt/c/Users/Åsa/_C.so: undefined symbol", "ImportError: .../_C.so: undefined symbol"),
        ("gcc -I/home/bert/include failed", "gcc -I.../include failed"),
        ("no file in D:/Bert/x or ~/clips/y", "no file in .../y"),
        ("/home/anna is full", ".../USER is full"),
        ("Anna_wedding_v2.safetensors", "USER_wedding_v2.safetensors"),
        ("savanna 1/2, and/or https://github.com/thu-ml/SageAttention", None),
    ],
)
def test_folders_and_the_users_name_are_taken_out(monkeypatch, text, shared):
    monkeypatch.setenv("USERNAME", "anna")
    assert anonymous(text) == (shared or text)
