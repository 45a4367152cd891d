"""The methods, by the name that `--method` takes. Each is imported only when it is chosen."""

METHODS = {
    "pearl": "engine.methods.pearl:Pearl",
    "pectp": "engine.methods.pectp:Pectp",
    "ranpac": "engine.methods.ranpac:RanPac",
    "simplecil": "engine.methods.simplecil:SimpleCil",
}
