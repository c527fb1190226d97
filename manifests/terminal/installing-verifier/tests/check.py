from iniconfig import IniConfig

config = IniConfig("/app/service.ini")
assert config["server"]["port"] == "9090"
assert config["database"]["port"] == "5432"
