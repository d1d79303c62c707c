from hfpad.cli import app

app(prog_name="hfpad")
