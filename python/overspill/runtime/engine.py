from overspill.engine import Engine

DeepSpeedEngine = Engine
