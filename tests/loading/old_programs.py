"""Programs as Paddle 1 and 2 saved them, with just the attributes that a case gives."""

import struct

import numpy as np
from paddle import inference
from paddle.base.proto import framework_pb2 as pb

_TYPES = {"float32": "FP32", "int32": "INT32", "int64": "INT64", "bool": "BOOL", "uint8": "UINT8"}
_FIELDS = {
    bool: (("BOOLEAN", "b"), ("BOOLEANS", "bools")),
    int: (("INT", "i"), ("INTS", "ints")),
    float: (("FLOAT", "f"), ("FLOATS", "floats")),
    str: (("STRING", "s"), ("STRINGS", "strings")),
    np.int64: (("LONG", "l"), ("LONGS", "longs")),
}


def _type_of(array):
    return getattr(pb.VarType, _TYPES[array.dtype.name])


def tensor_bytes(array):
    header = pb.VarType.TensorDesc(data_type=_type_of(array), dims=array.shape).SerializeToString()
    return struct.pack("<IQIi", 0, 0, 0, len(header)) + header + array.tobytes()


def write(folder, ops, feeds, saved, results):
    """``ops`` are (type, inputs, outputs, attributes). ``results`` stand for what is fetched."""
    program = pb.ProgramDesc()
    block = program.blocks.add(idx=0, parent_idx=-1)
    for name, kind in (("feed", pb.VarType.FEED_MINIBATCH), ("fetch", pb.VarType.FETCH_LIST)):
        block.vars.add(name=name, persistable=True).type.type = kind
    written = (np.atleast_1d(x).tolist() for op in ops for x in op[2].values())
    others = {name: np.zeros(1, "float32") for names in written for name in names}
    for name, array in (others | results | feeds | saved).items():
        kind = block.vars.add(name=name, persistable=name in saved).type
        kind.type = pb.VarType.DENSE_TENSOR
        tensor = getattr(kind, "dense_tensor" if hasattr(kind, "dense_tensor") else "lod_tensor")
        tensor.tensor.data_type = _type_of(array)
        tensor.tensor.dims.extend(array.shape)
    first = [("feed", {"X": "feed"}, {"Out": x}, {"col": i}) for i, x in enumerate(feeds)]
    last = [("fetch", {"X": y}, {"Out": "fetch"}, {"col": i}) for i, y in enumerate(results)]
    for kind, inputs, outputs, attributes in (*first, *ops, *last):
        op = block.ops.add(type=kind)
        for slots, names in ((op.inputs, inputs), (op.outputs, outputs)):
            for key, name in names.items():
                slots.add(parameter=key, arguments=np.atleast_1d(name).tolist())
        for key, value in attributes.items():
            is_list = isinstance(value, list)
            label, field = _FIELDS[type([*value, 0][0] if is_list else value)][is_list]
            op.attrs.add(name=key, type=getattr(pb, label), **{field: value})
    folder.mkdir(exist_ok=True)
    (folder / "m.pdmodel").write_bytes(program.SerializeToString())
    (folder / "m.pdiparams").write_bytes(b"".join(tensor_bytes(saved[x]) for x in sorted(saved)))
    return folder


def in_paddle_inference(folder, feeds, sets_test_mode):
    """One of its passes sets the test mode. They take most of the time."""
    config = inference.Config(str(folder / "m.pdmodel"), str(folder / "m.pdiparams"))
    (getattr(config, "disable_onednn", None) or config.disable_mkldnn)()
    config.disable_glog_info()
    config.switch_ir_optim(sets_test_mode)
    predictor = inference.create_predictor(config)
    for name, array in feeds.items():
        predictor.get_input_handle(name).copy_from_cpu(array)
    predictor.run()
    return [predictor.get_output_handle(y).copy_to_cpu() for y in predictor.get_output_names()]
