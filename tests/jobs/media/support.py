import base64

from rayform.jobs.media.reader import MediaReader
from rayform.params.config import EngineConfig
from tests.support.pictures import file_of, noise

PNG = file_of(noise())
DATA_URL = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"


def reader(base=None, **arguments):
    return MediaReader(EngineConfig(model="stub", **arguments), base and str(base))
