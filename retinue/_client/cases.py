from retinue._operations.cases import load as load
