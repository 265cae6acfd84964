def extern(builder, symbol, operands, dtype):
    raise NotImplementedError(symbol)
