import forerun.hf


def generate(model, **arguments):
    return forerun.hf.generate(model, **arguments)
